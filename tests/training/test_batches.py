"""From files to documents, and from documents to rows."""

import collections
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.model.config import Config
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.learning import learn_sentencepiece
from rwkv_jax.text.subword import SentencePieceTokenizer
from rwkv_jax.training.batches import Batches
from rwkv_jax.training.corpus import Corpus, Inputs
from rwkv_jax.training.run import _batches
from rwkv_jax.training.settings import DataTable, read_settings
from tests.jobs.test_files import jsonl

START, END = 1, 2
LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=12)


def numbered(lengths, prompts=None):
    """Every token is different, so that each tells where it came from."""
    lengths = np.array(lengths)
    firsts, none = lengths.cumsum() - lengths, 0 * lengths
    prompts = none if prompts is None else np.array(prompts)
    corpus = Corpus([3 + np.arange(lengths.sum())], none, firsts, lengths, prompts, START, END)
    return corpus, [[START, *range(3 + a, 3 + a + n), END] for a, n in zip(firsts, lengths, strict=True)]


def histories(batches):
    """For each counted target, all that the model has read since its state was empty, and then the target."""
    read = collections.defaultdict(list)
    for batch in batches:
        for lane, row in enumerate(zip(*batch, strict=True)):
            for token, target, start, counted in zip(*row, strict=True):
                read[lane] = [*([] if start else read[lane]), token]
                if counted:
                    yield [*read[lane], target]


@settings(max_examples=60)
@given(LENGTHS, st.integers(1, 4), st.sampled_from([("stream", False), ("stream", True), ("alone", False)]))
def test_each_token_is_a_target_once_and_sees_only_its_own_document(lengths, size, way):
    corpus, documents = numbered(lengths)
    found = list(histories(Batches(corpus, size, 8, *way, seed=0).once()))
    assert sorted(h[-2:] for h in found) == sorted(d[i : i + 2] for d in documents for i in range(len(d) - 1))
    assert all(any(d[i : i + len(h)] == h for d in documents for i in range(len(d))) for h in found)


@settings(max_examples=60)
@given(LENGTHS, st.sampled_from(["whole", "alone"]))
@pytest.mark.filterwarnings("ignore:.*longer than the context")
def test_a_response_is_learnt_after_its_whole_prompt_and_the_prompt_is_not(lengths, packing):
    prompts = [1, *(n // 2 for n in lengths[1:])]
    corpus, documents = numbered(lengths, prompts)
    batches = Batches(corpus, 1, 8, packing, False, seed=0, truncate=True)
    wanted = [
        d[:end] for d, n in zip(documents, prompts, strict=True) for end in range(n + 2, min(len(d), 9) + 1)
    ]
    for epoch in range(2):
        assert sorted(histories(batches[epoch * batches.rows + n] for n in range(batches.rows))) == sorted(
            wanted
        )


def test_a_carried_state_spans_rows_and_a_batch_depends_on_its_step_alone():
    corpus, documents = numbered([70, 3, 40])
    batches = Batches(corpus, 2, 8, "stream", True, seed=0)
    run = [batches[step] for step in range(3 * batches.steps_per_epoch)]
    found = list(histories(run))
    assert max(map(len, found)) > 32
    assert all(any(d[i : i + len(h)] == h for d in documents for i in range(len(d))) for h in found)
    assert len({tuple(h[-2:]) for h in histories(run[: batches.steps_per_epoch])}) == 116
    again = Batches(corpus, 2, 8, "stream", True, seed=0)
    for step in (20, 3, 9):
        np.testing.assert_array_equal(again[step], run[step])


def test_long_examples_are_cut_only_on_request():
    for packing in ("whole", "alone"):
        with pytest.raises(rj.RWKVError, match=r"2 of 3 examples are longer.*data\.context = 13"):
            Batches(numbered([3, 9, 12], [1, 1, 8])[0], 1, 8, packing, False, 0)
    assert len(list(histories(Batches(numbered([12], [8])[0], 1, 13, "whole", False, 0).once()))) == 5
    with pytest.warns(UserWarning, match="2 of 3 rows are longer.*1 have no room"):
        Batches(numbered([3, 9, 12], [1, 1, 8])[0], 1, 8, "whole", False, 0, truncate=True)
    with pytest.raises(rj.RWKVError, match="Every prompt fills"):
        Batches(numbered([12], [8])[0], 1, 8, "whole", False, 0, truncate=True)


def documents_in(tmp_path, *names, **data):
    inputs = Inputs([str(tmp_path / name) for name in names], DataTable(train="x", **data), tmp_path / "run")
    corpus = inputs.corpus(
        tmp_path / "cache", open_tokenizer("bytes"), Config(layers=1, width=64, vocab_size=256)
    )
    return [(corpus.ids(n, 0, size + 2).tolist(), corpus.prompts[n]) for n, size in enumerate(corpus.lengths)]


def write_binidx(stem, items, code=8, dtype="<u2", documents=None):
    documents = np.array(range(len(items) + 1) if documents is None else documents, "<i8")
    lengths = np.array(list(map(len, items)), "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(items), len(documents))
    tables = lengths.tobytes() + offsets.tobytes() + documents.tobytes()
    stem.with_suffix(".idx").write_bytes(header + tables)
    np.concatenate(items).astype(dtype).tofile(stem.with_suffix(".bin"))


@pytest.mark.parametrize(("name", "kind"), [("x", (8, "<u2")), ("x.bin", (4, "<i4")), ("x.idx", (1, "u1"))])
def test_binidx_gives_what_its_text_gives(tmp_path, name, kind):
    write_binidx(tmp_path / "x", [[*b"one", 0], [0], [*b"two"]], *kind)
    jsonl(tmp_path / "x.jsonl", [{"text": "one"}, {"text": ""}, {"text": [*b"two"]}])
    assert documents_in(tmp_path, name, "x.jsonl") == 2 * [([0, *b"one", 0], 0), ([0, *b"two", 0], 0)]


@pytest.mark.parametrize(
    ("items", "documents"),
    [
        ([[1, 2, 3, 0, 0, 4, 0, 5, 6]], None),
        ([[1, 2], [3, 0], [4], [5], [6, 0]], [0, 2, 3, 5]),
        ([[1, 2, 3], [4], [5, 6]], [0]),
    ],
)
def test_binidx_documents_end_at_end_tokens_and_where_the_index_says(tmp_path, monkeypatch, items, documents):
    monkeypatch.setattr("rwkv_jax.training.corpus._IDS_CHECKED_AT_ONCE", 3)
    write_binidx(tmp_path / "x", items, documents=documents)
    assert [ids for ids, _ in documents_in(tmp_path, "x")] == [[0, 1, 2, 3, 0], [0, 4, 0], [0, 5, 6, 0]]


def test_binidx_by_glob_and_in_capitals(tmp_path):
    for n, name in enumerate("abC", 1):
        write_binidx(tmp_path / name, [[n, 0]])
    for file in list(tmp_path.glob("C.*")):
        file.rename(tmp_path / file.name.upper())
    assert [ids[1] for ids, _ in documents_in(tmp_path, "*.bin", "C.BIN", "C")] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], "points outside"),
        (".bin", lambda data: b"\xff" * len(data), "another tokenizer"),
        (".idx", lambda data: data[:40], "truncated"),
        (".idx", lambda data: data[:-1], "truncated"),
        (".idx", lambda data: data[:-1] + b"\1", "damaged"),
        (".idx", lambda data: data[:17] + b"\6" + data[18:], "must be integers"),
        (".idx", lambda data: b"text", "not a binidx index"),
    ],
)
def test_a_bad_binidx_is_named(tmp_path, suffix, change, message):
    write_binidx(tmp_path / "x", [[5, 6, 0], [7, 0]])
    (file := tmp_path / f"x{suffix}").write_bytes(change(file.read_bytes()))
    with pytest.raises(rj.RWKVError, match=message):
        documents_in(tmp_path, "x.bin")


def test_a_spreadsheet_of_prompts_with_a_bad_row(tmp_path):
    (tmp_path / "x.csv").write_bytes(b"\xef\xbb\xbfAsk;Answer\r\nab;c\r\n\r\n\xff;x\r\n;d\r\n")
    with pytest.warns(UserWarning, match="Left out 1 bad rows.*row 1"):
        found = documents_in(tmp_path, "x.csv", text_field="answer", prompt_field="ask")
    assert found == [([0, *b"abc", 0], 2), ([0, *b"d", 0], 0)]


@pytest.fixture(scope="module")
def learnt():
    texts = ["The cat sat on the mat.\n\nThe dog  lay on the log.\r\n"] * 20
    return SentencePieceTokenizer("learnt", learn_sentencepiece(texts, 320))


@given(st.text() | st.text(" \n\t\r\0▁\u00a0\ufeff\ufffdThe猫ﬁ</s>"))
def test_a_learnt_tokenizer_gives_back_any_text(learnt, text):
    ids = learnt.encode(text)
    assert learnt.decode(ids) == b"".join(map(learnt.token_bytes, ids)).decode() == text
    assert not {0, 1} & set(ids)


def test_a_learnt_tokenizer_has_learnt_and_says_when_it_cannot(learnt):
    assert (len(learnt.encode("The cat sat")), learnt.start_id, learnt.end_ids) == (3, 0, (0,))
    with pytest.raises(rj.RWKVError, match="256 bytes"):
        learn_sentencepiece(["some text"], 100)


def test_a_run_that_began_with_cut_examples_goes_on_with_them():
    data = {"train": "x", "prompt_field": "ask", "context": 8}
    tables = read_settings({"output": "run", "model": {"source": "demo"}, "data": data})
    arguments = tables, {"train": numbered([3, 9], [1, 1])[0]}, Config(layers=1, width=64, vocab_size=256)
    with pytest.raises(rj.RWKVError, match=r"data\.truncate"):
        _batches(*arguments, has_begun=False)
    with pytest.warns(UserWarning, match="are cut"):
        assert _batches(*arguments, has_begun=True)["train"].rows == 2

"""`lm.generate` and `lm.stream`."""

import json

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.engine.worker import Worker
from tests import oracle
from tests.checks import assert_equal, assert_identical, numbers, random_ids, tokens_in
from tests.model.test_golden import golden
from tests.snapshots.samples import finish, start

FREE = {"end_ids": (), "max_tokens": 12}
LETTERS = {"banned_tokens": [i for i in range(256) if i not in b"abc"], "temperature": 9.0}


@pytest.mark.parametrize("name", ["v7-random", "v7-small", "v7-reverse", "v7-tiny"])
def test_greedy_output_equals_the_official_packages(data, name):
    path, wanted, _ = golden(data, name)
    lm = rj.load(path, dtype="float32")
    out = lm.generate(wanted["tokens"], temperature=0, max_tokens=64, start_token=False, end_ids=())
    assert out.tokens == wanted["greedy"].tolist()


def test_a_trained_model_reverses_numbers(data):
    lm = rj.load(data / "models/v7-reverse.pth", dtype="float32")
    digits = [np.random.default_rng(n).integers(10, size=n).tolist() for n in (1, 3, 17, 40)]
    results = lm.generate([[*each, 10] for each in digits], temperature=0, start_token=False, end_ids=11)
    assert [out.tokens for out in results] == [each[::-1] for each in digits]
    assert {(out.finish_reason, out.text) for out in results} == {("end", None)}


def test_logprobs_and_snapshots_match_the_oracle(lm, tensors):
    prompts = random_ids([1, 40, 9])
    results = lm.generate(prompts, temperature=2.0, top_k=20, seed=0, max_tokens=[5, 0, 11], end_ids=())
    assert [(len(out.tokens), out.finish_reason) for out in results] == [(n, "length") for n in (5, 0, 11)]
    for prompt, out in zip(prompts, results, strict=True):
        ids = [0, *prompt, *out.tokens]
        logits, state = oracle.forward(tensors, ids)
        assert_equal(out.logprobs, oracle.logprobs(tensors, ids)[len(prompt) :])
        assert_equal(
            (rj.export_state(lm.model, out.snapshot.state), out.snapshot.logits), (state, logits[-1])
        )
        assert out.snapshot.n_tokens == len(ids) - 1


def test_a_row_does_not_depend_on_its_neighbours(lm):
    rows = [
        {"prompt": "one", "temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop": [], "presence_penalty": 3.0},
        {
            "prompt": "two" * 30,
            "temperature": 1.0,
            "top_p": 0.7,
            "top_k": 0,
            "stop": [],
            "presence_penalty": 0,
        },
        {
            "prompt": "",
            "temperature": 2.0,
            "top_p": 1.0,
            "top_k": 9,
            "stop": range(99),
            "presence_penalty": 1,
        },
    ]
    together = lm.generate(**{key: [row[key] for row in rows] for key in rows[0]}, seed=[4, 5, 6], **FREE)
    for row, seed, out in zip(rows, [4, 5, 6], together, strict=True):
        alone = lm.generate(**row, seed=seed, **FREE)
        assert (out.tokens, out.finish_reason) == (alone.tokens, alone.finish_reason)
        assert_equal(numbers(out.snapshot), numbers(alone.snapshot))


def test_samples_differ_repeat_and_share_one_reading(lm, steps):
    def sample(seed, **options):
        groups = lm.generate(["same", "same"], n=16, seed=seed, **FREE, **options)
        return [tuple(out.tokens) for group in groups for out in group]

    first = sample(1)
    assert (len(set(first)), tokens_in(steps)) == (32, 10)
    assert first == sample(1, batch_size=4) == sample(jax.random.key(1)) == sample(jax.random.PRNGKey(1))
    assert not set(first) & set(sample(2))
    assert sample(None) != sample(None)


def test_end_tokens_and_stop_tokens(lm):
    free = lm.generate("a", seed=3, **FREE)
    at = free.tokens.index(token := free.tokens[4])
    ended = lm.generate("a", seed=3, max_tokens=12, end_ids=token)
    assert (ended.tokens, ended.finish_reason) == (free.tokens[:at], "end")
    assert ended.end_logprob == pytest.approx(free.logprobs[at])
    stopped = lm.generate("a", seed=3, stop=token, **FREE)
    assert (stopped.tokens, stopped.text, stopped.finish_reason) == (
        free.tokens[: at + 1],
        ended.text,
        "stop",
    )
    for out in (ended, stopped):
        assert_equal(numbers(out.snapshot), numbers(lm.read([97, *out.tokens])))
    assert lm.generate("a", logit_bias={0: 99}).finish_reason == "end"


@pytest.mark.parametrize("seed", range(4))
def test_streamed_pieces_join_to_the_text_and_never_hold_stop_text(lm, seed):
    options = {"seed": seed, "max_tokens": 60, **LETTERS}
    free = lm.generate("x", **options).text
    stop = free[20:24]
    stream = lm.stream("x", stop=[stop, "abcabcabcabc"], **options)
    assert stream.result is None
    assert "".join(stream) == stream.result.text == free[: free.index(stop)]
    assert (bytes(stream.result.tokens).decode(), stream.result.finish_reason) == (
        stream.result.text + stop,
        "stop",
    )


def test_a_closed_stream_has_a_result(lm):
    stream = lm.stream("x", seed=0, **LETTERS)
    text = next(stream) + next(stream)
    stream.close()
    assert (stream.result.text, stream.result.snapshot.n_tokens, list(stream)) == (text, 3, [])


def test_twenty_then_twenty_in_a_new_process_equal_forty(lm, checkpoint, tmp_path):
    options = {
        "temperature": 4.0,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.4,
        "penalty_decay": 0.9,
        "banned_tokens": [i for i in range(256) if i not in "aéñü".encode()],
    }
    wholes = (lm.generate("x", seed=seed, max_tokens=40, **options) for seed in range(200))
    seed, whole = next(
        (n, out) for n, out in enumerate(wholes) if out.tokens[19] == 0xC3 and 128 < out.tokens[20] < 192
    )
    first = lm.generate("x", seed=seed, max_tokens=20, **options)
    first.snapshot.save(tmp_path / "half")
    code = (
        "import json; lm = rj.load(args[0], dtype='float32')\n"
        "out = lm.generate('', after=lm.restore(args[1]), max_tokens=20, **json.loads(args[3]))\n"
        "out.snapshot.save(args[2]); print(json.dumps([out.text, out.tokens, out.logprobs.tolist()]))"
    )
    arguments = checkpoint, tmp_path / "half", tmp_path / "end", json.dumps(options)
    # On the same device, since the numbers are to be identical.
    platform = jax.default_backend().replace("gpu", "cuda")
    text, tokens, logprobs = json.loads(finish(start(code, *arguments, JAX_PLATFORMS=platform)))
    assert text[0] in "éñü"
    assert (first.text + text, first.tokens + tokens) == (whole.text, whole.tokens)
    assert [*first.logprobs, *logprobs] == list(whole.logprobs)
    assert_identical(numbers(lm.restore(tmp_path / "end")), numbers(whole.snapshot))


def test_a_new_seed_or_more_text_begins_a_new_stream(lm):
    first = lm.generate("x", seed=0, presence_penalty=50, **FREE)
    plain = lm.snapshot(first.snapshot.state, logits=first.snapshot.logits)
    for prompt, options in (("", {"seed": 1}), ("y", {"temperature": 0})):
        a, b = (
            lm.generate(prompt, after=s, presence_penalty=50, **options, **FREE)
            for s in (first.snapshot, plain)
        )
        assert a.tokens == b.tokens


def test_settings_and_lengths_do_not_recompile(lm, caplog):
    # The lengths below are read in two shapes.
    lm.generate(["a", "b" * 20, "c"], top_p=0.5, **FREE)
    lm.generate(["a" * 100, "b" * 200, "c" * 70, "d" * 90, "e" * 80], top_p=0.5, batch_size=4, **FREE)
    with jax.log_compiles():
        for n in range(1, 9):
            options = {
                "temperature": n / 4,
                "top_k": n,
                "typical_p": n / 9,
                "banned_tokens": range(n),
                "seed": n,
            }
            lm.generate(["x" * 7 * n] * (3 + n % 2), max_tokens=n, presence_penalty=n, **options)
    assert [message for message in caplog.messages if message.startswith("Compiling")] == []


def test_a_row_that_is_not_finite_ends_alone(lm):
    good = lm.read("a")
    bad = lm.snapshot(jax.tree.map(lambda leaf: leaf * np.nan, good.state), logits=good.logits)
    with pytest.warns(UserWarning, match="not finite for 1 texts, first 0"):
        results = lm.generate(["", ""], after=[bad, good], seed=[1, 1], **FREE)
    assert (len(results[0].tokens), results[0].finish_reason) == (1, "end")
    assert results[1].tokens == lm.generate("a", seed=1, **FREE).tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": lambda step: 1 - step / 10}, r"temperature\(11\)"),
        ({"temperature": [1, 1, 1]}, "3 values for 2 prompts"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2.5}, "top_k"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 0}, "n is 0"),
        ({"seed": "x"}, "seed"),
        ({"seed": [1]}, "1 values for 2 prompts"),
        ({"stop": ""}, "empty string"),
        ({"stop": b"t"}, "not a token id"),
        ({"temperature": lambda: 1}, "function of the step"),
        ({"beams": 2, "temperature": lambda step: 0.9**step}, "does not sample"),
        ({"stop": 256}, "stop.*256"),
        ({"banned_tokens": range(256)}, "Every token is banned"),
        ({"logit_bias": {"a": 1}}, "not a token id"),
        ({"after": [None]}, "1 snapshots for 2 texts"),
        ({"beams": 2, "n": 3}, "at most that many"),
        ({"beams": 2, "top_p": 0.5}, "does not sample"),
        ({"beams": 10**6}, "limit"),
        ({"start_token": False}, "Prompt 1 has nothing"),
        ({"cache": {}}, "PrefixCache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_settings_are_refused_before_any_work(lm, monkeypatch, options, message):
    monkeypatch.setattr(Worker, "send", None)
    with pytest.raises(rj.RWKVError, match=message):
        lm.generate(["a", ""], **options)


def test_a_stream_is_of_one_sample(lm):
    for prompt, options, message in (("a", {"n": 2}, "one prompt"), ("a", {"temp": 1}, "no option 'temp'")):
        with pytest.raises(rj.RWKVError, match=message):
            lm.stream(prompt, **options)


@pytest.mark.parametrize("option", ["banned_tokens", "stop", "end_ids"])
def test_an_iterator_does_what_its_list_does(lm, option):
    def tokens(**more):
        return lm.generate("x", temperature=0, max_tokens=8, **{"end_ids": []} | more).tokens

    first = tokens()[:1]
    assert tokens(**{option: iter(first)}) == tokens(**{option: first}) != tokens()
    assert tokens(**{option: iter([iter(first)])}) == tokens(**{option: first})


def test_a_bias_of_minus_infinity_bans_in_any_float_type(lm):
    (best,) = lm.generate("x", temperature=0, max_tokens=1).tokens
    assert best not in lm.generate("x", temperature=0, logit_bias={best: np.float32("-inf")}).tokens

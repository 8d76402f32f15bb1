"""`lm.encode_chat`, and training on conversations."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pandas
import pytest

import rwkv_jax as rj
from rwkv_jax.text import open_tokenizer
from rwkv_jax.training.corpus import Inputs
from rwkv_jax.training.settings import DataTable
from tests import oracle
from tests.jobs.test_files import jsonl
from tests.snapshots.samples import FROZEN
from tests.text.conftest import train_sentencepiece  # noqa: F401


def chat(*turns):
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def learnt(lm, transcript):
    runs = itertools.groupby(zip(*transcript, strict=True), lambda pair: pair[1])
    return [lm.tokenizer.decode([token for token, _ in run]) for is_learnt, run in runs if is_learnt]


@pytest.mark.parametrize("template", ["world", "g1", "g1-think", "raven"])
def test_the_ids_are_those_that_chat_sends(lm, template):
    asked = [{"role": "system", "content": "Be brief"}, *chat("Hi", "Héllo\n\nyou", "Why?")]
    sent = lm.chat(asked, template=template, max_tokens=1).prompt_ids
    assert lm.encode_chat(asked, template=template).ids.tolist() == sent and sent[0] == 0
    ids, mask = lm.encode_chat([*asked, {"role": "assistant", "content": "So"}], template=template)
    assert ids[: len(sent)].tolist() == sent and mask[len(sent) :].all() and not mask[len(sent) - 1]


@pytest.mark.parametrize(
    ("template", "turns", "replies"),
    [
        ("world", ("a", " é\n\nb ", "é", "c"), [" é\nb\n\n", " c\n\n"]),
        ("world", ("a", "", "User: a", "a", "b"), ["\n\n", " a\n\n"]),
        ("world", ("a",), []),
        ("raven", ("a", "b"), [" b\n\n"]),
        ("g1", ("a", "b", "c", "d"), [" b\n\nUser:", ">\nd\n\nUser:"]),
        ("g1-think", ("a", "<think>b</think>c"), [">b</think>c\n\nUser:"]),
    ],
)
def test_the_mask_has_each_reply_and_its_end(lm, template, turns, replies):
    assert learnt(lm, lm.encode_chat(chat(*turns), template=template)) == replies


def test_a_reply_with_a_weight_of_zero_is_read_and_not_learnt(lm):
    turns = chat("a", "b", "c", "d", "e", "f")
    for weights, replies in (((0, 1, None), "df"), ((1, 0, 0), "b")):
        weighed = [m | {"weight": weights[n // 2]} if n % 2 else m for n, m in enumerate(turns)]
        found = lm.encode_chat(weighed)
        assert found.ids.tolist() == lm.encode_chat(turns).ids.tolist()
        assert learnt(lm, found) == [f" {reply}\n\n" for reply in replies]
    with pytest.raises(rj.RWKVError, match=r"Message 1 has the weight 0\.5"):
        lm.encode_chat([turns[0], turns[1] | {"weight": 0.5}])


@pytest.mark.parametrize(("suffix", "spell"), [("jsonl", list), ("parquet", list), ("parquet", json.dumps)])
def test_a_run_reads_the_tools_of_each_row(lm, tmp_path, suffix, spell):
    def tool(name):
        return {"name": name, "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}

    def calling(name):
        return [*chat("a"), {"role": "assistant", "tool_calls": [{"name": name, "arguments": {name: "x"}}]}]

    cases = [(calling(name), [tool(name)]) for name in ("now", "where")] + [(chat("a", "b"), [])]
    rows, file = [{"messages": m, "Tools": spell(tools)} for m, tools in cases], tmp_path / f"in.{suffix}"
    jsonl(file, rows) if suffix == "jsonl" else pandas.DataFrame(rows).to_parquet(file)
    inputs = Inputs([str(file)], DataTable(train="x"), tmp_path / "run")
    corpus = inputs.corpus(tmp_path / "ids", lm.tokenizer, lm.model.config)
    for n, (messages, tools) in enumerate(cases):
        sent = lm.encode_chat(messages, tools=tools).ids.tolist()
        assert corpus.ids(n, 0, corpus.lengths[n] + 1).tolist() == sent


def test_thoughts_and_calls_are_part_of_a_reply(lm):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    asked = [*chat("a"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    asked.append({"role": "tool", "tool_call_id": "1", "content": "noon"})
    options = {"template": "g1-think", "tools": [{"name": "now"}]}
    found = lm.encode_chat(
        [*asked, {"role": "assistant", "content": "c", "reasoning_content": "b"}], **options
    )
    called, said = learnt(lm, found)
    assert '"now"' in called and "noon" not in called and said == ">b</think>\nc\n\nUser:"
    assert lm.encode_chat(asked, **options).ids.tolist() == lm.chat(asked, max_tokens=1, **options).prompt_ids


@pytest.mark.parametrize("end", ["<e>", "\n\n"])
def test_a_models_own_template(lm, end):
    source = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}assistant:"
    own = json.dumps(
        {"source": source.replace("END", end), "bos_token": "<s>", "eos_token": "<e>", "like": "world"}
    )
    turns = chat("a", "b<e>", "c", "d")
    ids, mask = lm.encode_chat(turns, template=own)
    sent = lm.chat(turns[:-1], template=own, max_tokens=1).prompt_ids
    ending = b"\0" if end == "<e>" else b"\n\nuser:"
    assert ids.tolist() == [*sent, *b" d", *ending]
    assert bytes(ids[mask].tolist()) == b" b<e>" + ending + b" d" + ending


def test_the_mask_with_tokens_of_several_bytes(lm):
    wide = rj.LanguageModel(rj.init_model(rj.Config(layers=1, width=64, vocab_size=65536), jax.random.key(0)))
    found = wide.encode_chat(chat("Hello there", "你好, good sir", "Why", "Because"), template="world")
    assert learnt(wide, found) == [" 你好, good sir\n\n", " Because\n\n"]


def test_a_tokenizer_that_puts_a_space_before_a_text_shifts_nothing(train_sentencepiece):  # noqa: F811
    model = rj.init_model(rj.Config(layers=1, width=64, vocab_size=290), jax.random.key(0))
    file = train_sentencepiece(normalization_rule_name="identity", remove_extra_whitespaces=False)
    own = rj.LanguageModel(model, file)
    ids, mask = own.encode_chat(chat(*["the cat", "a state"] * 3))
    assert b"".join(map(own.tokenizer.token_bytes, ids[mask].tolist())) == b" a state\n\n" * 3
    assert own.tokenizer.decode(ids) == "User: the cat\n\nAssistant: a state\n\n" * 3


def test_a_changed_template_is_saved_and_trained_with(lm, tmp_path):
    own = rj.LanguageModel(lm.model, template=dataclasses.replace(lm.template, user="Q:", stops=("!",)))
    own.save(tmp_path / "own")
    assert rj.load(tmp_path / "own").template == own.template
    assert rj.load(FROZEN / "changed-template-v1.safetensors").template == own.template
    tables = {
        "output": tmp_path / "run",
        "data": {"train": jsonl(tmp_path / "in.jsonl", [{"text": chat("a", "b")}]), "context": 32},
        "train": {"method": "lora", "steps": 1, "batch_size": 1},
        "optimizer": {"warmup_steps": 0},
        "lora": {"rank": 1, "matrices": "ffn.value", "layers": [-1]},
    }
    assert rj.train(tables, model=own).tokens == len(" b!")
    with pytest.raises(rj.RWKVError, match="the chat template"):
        rj.train(tables, model=lm)


def test_a_run_learns_the_replies_and_drops_nothing(lm, tensors, tmp_path):
    chats = [chat("a", "bc", "d", "e"), chat("f", "g")]
    rows = [{"messages": "plain"}, *({"messages": each} for each in (*chats, chat("unanswered")))]
    jsonl(tmp_path / "in.jsonl", rows)
    data = {"train": tmp_path / "in.jsonl", "text_field": "messages"}
    tables = {
        "output": tmp_path / "run",
        "model": {"dtype": "float32"},
        "train": {"method": "lora", "steps": 1, "batch_size": 1},
        "optimizer": {"warmup_steps": 0},
        "lora": {"rank": 1, "matrices": "ffn.*", "layers": [-1]},
    }
    with pytest.raises(rj.RWKVError, match="1 of 3 examples are longer"), pytest.warns(match="no reply"):
        rj.train(tables | {"data": data | {"context": 32}}, model=lm)
    with pytest.warns(match="Left out 1 bad rows"):
        result = rj.train(tables | {"data": data | {"context": 96}}, model=lm)
    wanted = [oracle.logprobs(tensors, [0, *b"plain", 0])]
    wanted += [oracle.logprobs(tensors, ids.tolist())[mask[1:]] for ids, mask in map(lm.encode_chat, chats)]
    assert result.tokens == 6 + 5 + 4 + 4
    loss = pandas.read_csv(tmp_path / "run/metrics.csv").loss[0]
    assert loss == pytest.approx(-np.concatenate(wanted).mean(), rel=1e-4)
    lm.save(tmp_path / "base.safetensors")
    adapter = rj.get_lora(rj.load_model(tmp_path / "base.safetensors", lora=result.path))
    assert {name.rpartition(".")[0] for name in adapter} == {"layers.1.ffn.key", "layers.1.ffn.value"}


def test_a_conversation_as_the_prompt_is_not_learnt(tmp_path):
    jsonl(tmp_path / "x", [{"ask": chat("a", "b", "c"), "text": reply} for reply in ("d", chat("", "d")[1:])])
    data = DataTable(train="x", prompt_field="ask", format="jsonl")
    config, tokenizer = rj.Config(layers=1, width=64, vocab_size=256), open_tokenizer("bytes")
    corpus = Inputs([str(tmp_path / "x")], data, tmp_path / "run").corpus(tmp_path / "ids", tokenizer, config)
    assert len(corpus.lengths) == 2
    for n, size in enumerate(corpus.lengths):
        assert bytes(corpus.ids(n, 1, size + 2)[corpus.counted(n, 0, size + 1)].tolist()) == b" d\n\n"


@pytest.mark.parametrize(
    ("choice", "message"),
    [({"matrices": "key"}, "Choose from att"), ({"layers": [2]}, "0 to 1"), ({"layers": []}, "No matrix")],
)
def test_a_wrong_choice_for_an_adapter_is_named(model, choice, message):
    with pytest.raises(rj.RWKVError, match=message):
        rj.add_lora(model, jax.random.key(0), rank=1, alpha=1, **choice)


def test_generating_under_jit_points_to_the_pure_functions(lm):
    for call in (lambda ids: lm.generate(ids), lambda _: lm.generate("a"), lambda ids: lm.score(ids)):
        with pytest.raises(rj.RWKVError, match=r"rj\.forward"):
            jax.jit(call)(np.array([1, 2]))

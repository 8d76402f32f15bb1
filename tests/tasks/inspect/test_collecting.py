"""Values, vectors and states of many texts, and what scoring and generation keep on request."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.bench.models import random_model
from rwkv_jax.bench.timing import compilations
from rwkv_jax.model import fusing
from rwkv_jax.tasks.inspect import collecting
from tests import oracle
from tests.checks import assert_equal, random_ids, relative_error
from tests.model.test_fused import CONFIG, ROUNDING

TEXTS = random_ids([20, 3, 40])


@pytest.mark.parametrize("names", ["*.output", "layers.0.output", ["embedding", "layers.1.*"]])
def test_batches_give_what_one_trace_does(lm, names):
    at = [[2, -1, 0, 2], [], [40]]
    whole, chosen = (dict(lm.trace_iter(iter(TEXTS), names, at=each)) for each in (None, iter(at)))
    for row, text in enumerate(TEXTS):
        wanted = {name: x for name, x in lm.trace(text, names).items() if not name.endswith("state")}
        assert list(whole[row]) == list(wanted)
        assert_equal(whole[row], wanted)
        for name, value in wanted.items():
            np.testing.assert_allclose(chosen[row][name], value[at[row]], rtol=1e-3, atol=1e-4)


def test_a_text_of_several_steps_after_a_snapshot(lm, tensors, steps):
    (text,) = random_ids([4200 if jax.default_backend() == "cpu" else 33_000])
    at = [1, len(text) - 50]
    ((_, found),) = lm.trace_iter([text], "layers.1.output", at=at, after=lm.read(TEXTS[1]))
    assert len(steps) > 2
    wanted = [lm.read([*TEXTS[1], *text[: n + 1]]).logits for n in at]
    assert_equal(rj.logit_lens(lm.model, found["layers.1.output"]), np.stack(wanted))


def test_outputs_come_from_the_fused_kernels_and_inner_values_from_plain_blocks(trusted_kernel, monkeypatch):
    config = dataclasses.replace(CONFIG, vocab_size=257, layers=1, gate_rank=32)  # No other test's programs.
    model, blocks, fused = (
        random_model(config, jax.random.key(0), dtype="bfloat16"),
        fusing.fused_blocks(),
        [],
    )
    # Interpreting the kernels is slow, and their own tests do it. Here a plain block stands in.
    monkeypatch.setattr(blocks, "prepare", lambda layers: layers)
    monkeypatch.setattr(blocks, "run_block", lambda layer, *rest: fused.append(True) or layer(*rest, "rnn"))
    monkeypatch.setattr("rwkv_jax.engine.runner.resolve_mode", lambda *_: "rnn")
    monkeypatch.setattr("rwkv_jax.engine.trials.has_passed", lambda *_: True)
    lm, names = rj.LanguageModel(model), ["layers.0.neurons", "layers.0.output"]
    wanted, _ = rj.trace(model.replace(dtype=np.dtype("float32")), [[0, *TEXTS[1]]], names)
    for name in names:
        assert not fused
        assert relative_error(dict(lm.trace_iter(TEXTS[1], name))[0][name], wanted[name][0]) < ROUNDING
    assert fused


def test_only_a_window_of_an_endless_source_is_taken(lm, monkeypatch):
    monkeypatch.setattr(collecting, "_BYTES_AHEAD", 4096)
    taken = itertools.count()
    results = lm.trace_iter((f"text {n}" for n in taken), "layers.0.output")
    assert [row for row, _ in itertools.islice(results, 10)] == list(range(10)) and next(taken) < 20


def test_several_layers_are_embedded_in_one_pass(lm):
    for pool in ("last", "mean"):
        wanted = np.stack([lm.embed(TEXTS, layer=layer, pool=pool) for layer in (1, 0)], 1)
        assert_equal(lm.embed(TEXTS, layer=[-1, 0], pool=pool), wanted)


def test_snapshots_at_positions_with_metadata(lm, tensors):
    notes = ({"n": n} for n in range(3))
    found = list(lm.read_iter(iter(TEXTS), at=[[5, 2, -1], [], [0, 3]], metadata=notes))
    assert [(row, s.n_tokens, s.metadata["n"]) for row, s in found] == [
        (0, 2, 0), (0, 5, 0), (0, 20, 0), (2, 0, 2), (2, 3, 2),
    ]  # fmt: skip
    for row, snapshot in found:
        assert_equal(snapshot.logits, oracle.forward(tensors, [0, *TEXTS[row][: snapshot.n_tokens]])[0][-1])
    assert [s.n_tokens for _, s in lm.read_iter(TEXTS, at=1, after=found[0][1])] == [3, 3, 3]
    assert found[0][1].metadata is not found[1][1].metadata


def ranked(tensors, ids):
    logprobs = np.asarray(jax.nn.log_softmax(oracle.forward(tensors, ids)[0]))[:-1]
    best = np.argsort(-logprobs)[:, :3]
    return best, np.take_along_axis(logprobs, best, 1)


def test_the_likeliest_tokens_in_scores_and_generations(lm, tensors):
    scores = lm.score([TEXTS[0], []], top_logprobs=3)
    ids, logprobs = ranked(tensors, [0, *TEXTS[0]])
    assert scores.top_ids[0].tolist() == ids.tolist() and scores.top_ids[1].shape == (0, 3)
    assert_equal(scores.top_logprobs[0], logprobs)
    out = lm.generate(TEXTS[1], max_tokens=4, seed=0, end_ids=[], top_logprobs=3, record="layers.1.output")
    ids, logprobs = ranked(tensors, out.prompt_ids + out.tokens)
    assert out.top_ids.tolist() == ids[-4:].tolist()
    assert_equal(out.top_logprobs, logprobs[-4:])
    logits = oracle.forward(tensors, out.prompt_ids + out.tokens)[0][-4:]
    assert_equal(rj.logit_lens(lm.model, out.values["layers.1.output"]), logits)


def test_a_function_of_the_logits_chooses_and_leaves_the_log_probabilities(lm, tensors):
    for index, sign in enumerate((1.0, -1.0)):
        function = jax.tree_util.Partial(lambda sign, logits: sign * logits, sign)
        with compilations() as compiled:
            outs = lm.generate(TEXTS[:2], max_tokens=4, temperature=0, end_ids=[], process_logits=function)
        assert not (index and compiled)
        for out in outs:
            logits = oracle.forward(tensors, ids := out.prompt_ids + out.tokens)[0]
            assert out.tokens == (sign * logits[-5:-1]).argmax(-1).tolist()
            assert_equal(
                (out.logprobs, out.snapshot.logits), (oracle.logprobs(tensors, ids)[-4:], logits[-1])
            )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.trace_iter(TEXTS, "*.state"), "read_iter"),
        (lambda lm: list(lm.trace_iter(TEXTS, "embedding", at=[4])), "Text 1: `at` holds 4"),
        (lambda lm: list(lm.trace_iter(TEXTS, "embedding", at=[1.5])), "must be a position"),
        (lambda lm: list(lm.read_iter(TEXTS, at=[[1], [1]])), "fewer entries"),
        (lambda lm: list(lm.read_iter(TEXTS[1], metadata=[{}, {}])), "more entries"),
        (lambda lm: lm.read_iter(TEXTS, at=1, every=2), "not both"),
        (lambda lm: lm.score("a", top_logprobs=21), "0 to 20"),
        (lambda lm: lm.generate("a", process_logits=lambda x: x[:3]), "must keep the shape"),
        (lambda lm: lm.generate("a", process_logits=np.asarray), "traced by JAX"),
        (lambda lm: lm.generate("a", process_logits=jax.numpy.log), "returned NaN"),
        (lambda lm: lm.generate("a", process_logits=lambda x: x - np.inf), "nothing to draw"),
        (lambda lm: lm.generate("a", beams=2, top_logprobs=1), "Beam search"),
        (lambda lm: lm.stream("a", record="embedding"), "only text"),
    ],
)
def test_mistakes_are_named(lm, call, message):
    with pytest.raises(rj.RWKVError, match=message):
        call(lm)


def test_a_tree_in_the_shape_of_a_model_shows_its_leaves(model):
    assert "\n" not in repr(model)
    for change, line in (
        (np.shape, "embedding: (256, 32)"),
        (lambda x: x.ndim == 2, "layers.0.att.mix_r: False"),
        (lambda x: np.float32(x.ndim), "head.weight: 2.0"),
    ):
        tree = jax.tree.map(change, model)
        assert f"    {line}\n" in repr(tree) + "\n" and tree._repr_html_() is None

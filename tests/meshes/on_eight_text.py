"""Scoring, generation and snapshots, by default and on a chosen mesh."""

import json
import pickle

import jax
import numpy as np
import pytest
from flax import serialization

import rwkv_jax as rj
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.request import Pooling, Read, Start
from rwkv_jax.serving import warming
from tests.checks import assert_equal, numbers, random_ids
from tests.meshes.samples import collectives, compiled_programs, make_model


@pytest.fixture(scope="module")
def alone():
    # A model that its owner has put on a device stays there.
    return rj.LanguageModel(jax.device_put(make_model(layers=1), jax.devices()[0]), "bytes")


@pytest.fixture(scope="module")
def usual():
    return rj.LanguageModel(make_model(layers=1), "bytes")


@pytest.fixture(scope="module")
def split(usual):
    return rj.LanguageModel(usual.model, "bytes", mesh="data=4,model=2")


def devices_of(lm):
    """Those that have a copy of the model."""
    runners = lm._reader.replicas._runners.values()
    return {device for runner in runners for device in runner._plain.embedding.devices()}


def test_scoring_is_data_parallel_by_default_and_has_no_collectives(monkeypatch):
    lm, texts = rj.LanguageModel(make_model(layers=1)), random_ids([700, *range(1, 40, 3), 150])
    options = {"batch_size": 8, "step_tokens": 32}
    with jax.default_device(jax.devices()[0]):
        wanted = lm.score(texts, **options)
    lm.score(texts[1])
    assert len(devices_of(lm)) == 1
    with compiled_programs(monkeypatch) as programs:
        got = lm.score(texts, **options)
    assert_equal(list(got.token_logprobs), list(wanted.token_logprobs))
    assert len(devices_of(lm)) == 8
    assert programs and not [found for program in programs for found in collectives(program)]
    assert lm.model.mesh is None


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize("mesh", [None, "data=8"])
def test_every_gpu_gets_the_fused_kernels_and_its_own_bursts(mesh, monkeypatch):
    """The devices pass for H100s, and the last one's programs are lowered for CUDA in place of compiling."""
    monkeypatch.setattr("rwkv_jax.devices.cuda_capability", lambda device: (9, 0))
    monkeypatch.setattr("rwkv_jax.devices.on_cpu", lambda: False)
    monkeypatch.setattr("rwkv_jax.lm.check_kernel", lambda *_: None)
    ranks = dict.fromkeys(("decay_rank", "rate_rank", "value_rank", "gate_rank"), 32)
    model = make_model(dtype="bfloat16", layers=1, width=256, head_size=64, **ranks)
    replicas, texts = rj.LanguageModel(model, mesh=mesh)._reader.replicas, []
    assert [replicas.runner(place)._is_fused for place in replicas.places()] == [True] * 8

    def lower(program, *arguments, **static):
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
        assert {device for array in arrays for device in array.devices()} == {jax.devices()[7]}
        lowered = program.trace(*arguments, **static).lower(lowering_platforms=("cuda",))
        if "mosaic_gpu" in lowered.as_text():
            texts.append(program.__name__)
            raise KeyboardInterrupt
        return lowered.out_info

    monkeypatch.setattr("rwkv_jax.engine.trials.begin_compiling", lambda what, calls, *_: calls(lower))
    start = Start(rj.init_state(model, 1), np.zeros(259, np.float32))
    request = Read(np.arange(9)) if mesh else warming._Rehearsal(start, 1)
    with pytest.raises(KeyboardInterrupt):
        Engine(replicas, iter([request]), places=replicas.places()[7:]).step()
    assert texts == ["begin" if mesh else "decode"] and replicas.tuning.burst > 1


def test_a_servers_engine_spreads_what_is_only_read(alone, usual):
    replicas, texts = usual._reader.replicas, random_ids([9] * 4)
    engine = Engine(replicas, places=replicas.places()[:2], is_interactive=True)
    reads = [Read(np.array([0, *text]), pooling=Pooling(1, len(text))) for text in texts]
    for read in reads:
        engine.submit(read)
    while engine.step():
        pass
    assert [worker.tokens_read for worker in engine._workers] == [20, 20]
    assert_equal(np.stack([read.vector for read in reads]), alone.embed(texts))


def test_texts_follow_a_snapshot_from_any_mesh(alone, usual, split, monkeypatch, tmp_path):
    (context,), texts = random_ids([30]), random_ids([3, 9, 40, 12, 7])
    wanted = alone.read(context)
    split.read(context).save(tmp_path / "saved")
    doc = split.read(context)
    assert_equal((numbers(doc), numbers(usual.restore(tmp_path / "saved"))), (numbers(wanted),) * 2)
    scores = alone.score(texts, after=doc).logprob
    with compiled_programs(monkeypatch) as programs:
        assert_equal(usual.score(texts, after=doc).logprob, scores)
    assert programs
    assert not [found for program in programs for found in collectives(program)]
    assert_equal(split.score(texts, after=wanted).logprob, scores)


@pytest.mark.parametrize("name", ["usual", "split"])
def test_batches_generate_alike(name, alone, request, monkeypatch):
    lm, prompts, cache = request.getfixturevalue(name), random_ids([5, 9, 14]), rj.PrefixCache(2**20)
    options = {"max_tokens": 4, "seed": 1, "top_k": 20, "frequency_penalty": 0.5}
    wanted = alone.generate(prompts, **options)
    with compiled_programs(monkeypatch) as programs:
        got = lm.generate(prompts, cache=cache, **options)
    assert [out.tokens for out in got] == [out.tokens for out in wanted]
    assert_equal([numbers(out.snapshot) for out in got], [numbers(out.snapshot) for out in wanted])
    decoding = [program for program in programs if "jit_decode" in program]
    assert len(decoding) == 3 and len(devices_of(lm)) >= 3
    step = decoding[0]
    # Only logits are gathered, and only where the vocabulary is split.
    gathered = {shape for kind, shape in collectives(step) if kind != "all-reduce"}
    assert gathered <= {(1, 259), (1, 260)}
    assert bool(collectives(step)) == (name == "split")
    # No program brings together the four heads of a state.
    assert not [s for p in programs for _, s in collectives(p) if name == "split" and s[1:] == (4, 8, 8)]
    assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(numbers(got[0].snapshot)))
    hits = cache.hits
    assert_equal(numbers(lm.read(prompts[1], cache=cache)), numbers(alone.read(prompts[1])))
    assert cache.hits == hits + 1


def test_a_model_pickles_after_it_has_used_every_device(usual):
    wanted = usual.score(["one", "two"]).logprob
    assert_equal(pickle.loads(pickle.dumps(usual)).score(["one", "two"]).logprob, wanted)


def test_the_callers_own_choice_of_devices_stands(usual):
    wanted = usual.score(["one", "two"]).logprob
    with jax.set_mesh(jax.make_mesh((8,), ("own",), axis_types=(jax.sharding.AxisType.Auto,))):
        assert_equal(usual.score(["one", "two"]).logprob, wanted)
    with jax.default_device(third := jax.devices()[2]):
        assert rj.LanguageModel(usual.model, mesh="data=1").model.embedding.devices() == {third}


def test_a_model_on_a_mesh_is_refused_inside_another(split):
    model, tokens = split.model, np.ones((2, 1), np.int32)
    twin = jax.sharding.Mesh(model.mesh.devices[:, ::-1], model.mesh.axis_names)
    uses = [lambda: split.score("a"), lambda: split.generate("a"), lambda: rj.forward(model, tokens)]
    for mesh, more in [
        (jax.make_mesh((8,), ("own",)), [lambda: jax.jit(rj.forward)(model, tokens)]),
        (twin, []),
    ]:
        for use in uses + more:
            with jax.set_mesh(mesh), pytest.raises(rj.RWKVError, match=r"set_mesh\(model\.mesh\)"):
                use()
    with jax.set_mesh(model.mesh):
        assert jax.eval_shape(rj.forward, model, tokens)[0].shape[:2] == (2, 1)
        assert rj.init_state(model, 2).batch == 2


def test_what_does_not_run_the_model_works_inside_another_mesh(split, tmp_path):
    snapshot = split.read("a")
    with jax.set_mesh(jax.make_mesh((8,), ("own",))):
        assert rj.hook_points(split.model) and "mode rnn" in repr(rj.LanguageModel(split.model))
        assert split.restore(snapshot).n_tokens == 1
        rj.save_model(split.model, tmp_path / "m.safetensors")
    assert rj.load(tmp_path / "m.safetensors").fingerprint == split.fingerprint


def test_padding_is_never_taken_for_vocabulary(usual, split):
    restored = serialization.from_bytes(usual.model, serialization.to_bytes(split.model))
    for use in (rj.LanguageModel, lambda model: rj.forward(model, [[1]])):
        with pytest.raises(rj.RWKVError, match="padded"):
            use(restored)


def test_beams_on_a_mesh(alone, split):
    got, wanted = (lm.generate("ab", beams=5, max_tokens=3) for lm in (split, alone))
    assert got.tokens == wanted.tokens
    assert_equal(np.array(got.logprobs), np.array(wanted.logprobs))


def test_commands_take_a_mesh(command, alone, tmp_path):
    rj.save_model(alone.model, model := tmp_path / "model.safetensors", tokenizer="bytes")
    (tmp_path / "in.jsonl").write_text('{"text": "one"}\n{"text": "another"}\n')
    rows = command("score", "in.jsonl", "--mesh", "data=4,model=2", model=model).stdout.splitlines()
    assert_equal(
        np.array([json.loads(row)["logprob"] for row in rows]), alone.score(["one", "another"]).logprob
    )
    for words in (
        ["score", "in.jsonl"],
        ["generate", "a"],
        ["chat"],
        ["info"],
        ["read", "in.jsonl", "--store", "s"],
    ):
        with pytest.raises(rj.RWKVError, match="does not divide"):
            command(*words, "--mesh", "model=3", model=model)


def test_values_and_patches_by_text_on_a_mesh(alone, split):
    texts, names = random_ids([9, 5, 7]), ["layers.0.neurons", "layers.0.output"]
    patches = [{"embedding": jax.tree_util.Partial(jax.numpy.maximum, floor)} for floor in (0.0, 0.5, -1.0)]
    assert_equal(*(dict(lm.trace_iter(texts, names)) for lm in (split, alone)))
    assert_equal(*(lm.score(texts, patches=patches).logprob for lm in (split, alone)))

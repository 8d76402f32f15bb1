"""Whatever shares a step, each request gets what it would get alone."""

import dataclasses
import gc
import subprocess
import sys
import time
import weakref
from unittest import mock

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.bench.timing import compilations
from rwkv_jax.display import progress
from rwkv_jax.engine import runner
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.request import Read
from rwkv_jax.engine.runner import kind_of
from rwkv_jax.model.init import random_model
from rwkv_jax.model.stacked import StackedState
from tests import oracle
from tests.checks import as_on_a_gpu, assert_equal, assert_identical, numbers, random_ids, tokens_in


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_an_accelerators_steps_match_the_oracle(tensors, model, mode, steps):
    lm = as_on_a_gpu(rj.LanguageModel(model, mode=mode), sizes=(256,))
    for lengths in ([600], [64] * 4 + [3, 150, 0, 17] * 3):
        texts = random_ids(lengths)
        for ids, snapshot in zip(texts, lm.read(texts), strict=True):
            logits, state = oracle.forward(tensors, [0, *ids])
            assert_equal((rj.export_state(model, snapshot.state), snapshot.logits), (state, logits[-1]))
        assert_equal(lm.score(texts).token_logprobs, [oracle.logprobs(tensors, [0, *ids]) for ids in texts])
    assert max(len(step.segments) for step in steps) > 4


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_row_that_is_not_finite_fails_alone_for_every_caller(lm, is_parallel):
    spoiled = rj.LanguageModel(lm.model.replace(embedding=lm.model.embedding.at[ord("!")].set(np.nan)))
    spoiled, texts = as_on_a_gpu(spoiled) if is_parallel else spoiled, ["ab", "c!d", "ef"]
    for call in (
        lambda lm: lm.score(texts).logprob,
        lambda lm: [scores.logprob for scores in lm.score_choices(texts, ["x", "yz"])],
        lambda lm: [snapshot.logits for snapshot in lm.read(texts)],
        lambda lm: [snapshot.logits for _, snapshot in lm.read_iter(texts)],
        lambda lm: lm.embed(texts),
        lambda lm: lm.embed(texts, pool="mean", layer=0),
        lambda lm: [out.snapshot.logits for out in lm.generate(texts, max_tokens=3, seed=0)],
    ):
        with pytest.warns(UserWarning, match="not finite for .* texts, first [12]"):
            got = np.array(call(spoiled))
        assert np.isnan(got[1]).all()
        assert_equal(got[::2], np.array(call(lm))[::2])


def test_shared_openings_are_read_once_within_a_call(lm, steps):
    system, topic, *ends = random_ids([40, 30, 3, 4, 5, 6, 20])
    texts = [system + topic + ends[0], system + ends[1], ends[4], system + topic + ends[2], system + ends[3]]
    ends_differ = len({end[0] for end in (*ends, topic, system)}) == 7
    wanted, tokens = lm.read(texts), [out.tokens for out in lm.generate(texts, seed=0, max_tokens=3)]
    steps.clear()
    got = lm.read(texts, cache=(cache := rj.PrefixCache(10**7)))
    assert ends_differ and tokens_in(steps) == 2 + 40 + 30 + sum(map(len, ends))
    assert cache.tokens_reused == len(texts) + sum(map(len, texts)) - tokens_in(steps)
    assert_equal(list(map(numbers, got)), list(map(numbers, wanted)))
    assert [snapshot.n_tokens for snapshot in got] == list(map(len, texts))
    for budget in (1, 10**7):
        cache = rj.PrefixCache(budget)
        assert [out.tokens for out in lm.generate(texts, seed=0, max_tokens=3, cache=cache)] == tokens


@pytest.mark.parametrize("count", [3, 40])
def test_one_context_is_read_once_for_all_its_texts(tensors, lm, steps, count):
    context, *texts = random_ids([50, *[4] * count])
    scores = lm.score(texts, contexts=context)
    assert tokens_in(steps) == 50 + 4 * count
    assert_equal(scores.token_logprobs, [oracle.logprobs(tensors, [0, *context, *ids])[50:] for ids in texts])


def test_snapshots_of_every_form_share_a_step_and_a_batch(tensors, model):
    lm = as_on_a_gpu(rj.LanguageModel(model), sizes=(256,), batch_sizes=(4,))
    contexts, texts = random_ids(range(1, 12)), random_ids([3] * 11, seed=1)
    after = lm.read(contexts)
    state, logits = numbers(after[1])
    after[2] = dataclasses.replace(after[2], state=jax.device_get(after[2].state))
    wholes = [[0, *context, *text] for context, text in zip(contexts, texts, strict=True)]
    wanted = [oracle.logprobs(tensors, whole)[-3:] for whole in wholes]
    assert_equal(lm.score(texts, after=after).token_logprobs, wanted)
    outs = lm.generate([[]] * 11, after=after, max_tokens=2, seed=0, end_ids=[])
    wholes = [[0, *context, *out.tokens] for context, out in zip(contexts, outs, strict=True)]
    wanted = [oracle.logprobs(tensors, whole)[-2:] for whole in wholes]
    assert_equal([np.array(out.logprobs) for out in outs], wanted)
    assert all(isinstance(each._held, StackedState) for each in after[3:])
    assert_identical(numbers(after[1]), (state, logits))
    assert [out.snapshot.parent for out in outs] == [dataclasses.replace(each).id for each in after]


def test_a_snapshot_that_was_followed_holds_its_state_once(model):
    lm = as_on_a_gpu(rj.LanguageModel(model), sizes=(256,))
    first, second = lm.read([[1], [2]])
    lm.read([[3], [4]], after=[first, second])
    stacked = weakref.ref(second._held.arrays[0])
    assert second.state.layers
    gc.collect()
    assert stacked() is None


def test_a_remote_snapshot_moves_once_for_all_its_steps(model, monkeypatch):
    lm = as_on_a_gpu(rj.LanguageModel(model), sizes=(256,))
    near, twin = lm.read([[1], [1]])
    far = dataclasses.replace(near, state=twin._held.replace(is_remote=True))
    texts = random_ids([200] * 3)
    wanted = lm.score(texts, after=near).logprob
    monkeypatch.setattr("rwkv_jax.model.stacked.uncommitted", move := mock.Mock(side_effect=lambda x: x))
    assert_identical(lm.score(texts, after=far).logprob, wanted)
    assert move.call_count == 1 and isinstance(far._held, rj.State)


def test_a_few_programs_serve_mixed_calls_and_new_weights_compile_nothing():
    config = rj.Config(layers=6, width=48, head_size=16, vocab_size=200)

    def use(lm):
        for count, length in (1, 1), (1, 40), (3, 9), (7, 30), (20, 5), (2, 300):
            texts = [[1 + (row + at) % 199 for at in range(length + row)] for row in range(count)]
            snapshots = lm.read(texts)
            lm.score(texts, after=snapshots[0])
            lm.embed(texts)
            lm.score_choices(texts, [[1], [2, 3]])

    first, second = (rj.LanguageModel(random_model(config, jax.random.key(seed))) for seed in (0, 1))
    assert first.fingerprint != second.fingerprint
    with compilations() as compiled:
        use(first)
    assert 0 < len(compiled) <= 25
    with compilations() as compiled:
        use(second)
    assert compiled == []


def test_a_new_adapter_compiles_nothing(lm):
    model = rj.add_lora(lm.model, jax.random.key(0), rank=2, alpha=4)
    changed = rj.set_lora(model, jax.tree.map(lambda x: x + 0.1, rj.get_lora(model)))
    before = rj.LanguageModel(model).generate("a", n=2, max_tokens=2, seed=0)
    with compilations() as compiled:
        after = rj.LanguageModel(changed).generate("a", n=2, max_tokens=2, seed=0)
    assert compiled == [] and before[0].logprobs[0] != after[0].logprobs[0]


def test_discarded_patches_are_not_kept_for_ever(model):
    held = []
    for _ in range(20):
        held.append(weakref.ref(function := lambda x: x))
        kind_of(rj.patch(model, {"layers.0.output": function}))
    gc.collect()
    assert held[0]() is None


def test_the_default_batch_follows_the_free_memory(lm, monkeypatch):
    from rwkv_jax.engine.batch import Batch

    sizes, make = [], Batch.__init__
    monkeypatch.setattr(
        Batch, "__init__", lambda self, runner, size: sizes.append(size) or make(self, runner, size)
    )
    for free in (10**9, 10**5, 0):
        monkeypatch.setattr("rwkv_jax.devices.free_bytes", lambda free=free: free)
        lm.generate("a", n=16, max_tokens=1)
    assert sizes == [16, 2, 1]


def test_loading_turns_on_the_persistent_cache_unless_the_user_has_spoken(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    script = f"""
import jax, rwkv_jax as rj
jax.jit(lambda x: -x)(1)
for enabled, folder in (False, None), (True, "own"), (True, None):
    jax.config.update("jax_enable_compilation_cache", enabled)
    jax.config.update("jax_compilation_cache_dir", folder)
    rj.load({str(checkpoint)!r})
    print(jax.config.jax_compilation_cache_dir)
for is_one_of_several_hosts in True, False:
    jax.distributed.is_initialized = lambda: is_one_of_several_hosts
    jax.config.update("jax_compilation_cache_dir", None)
    rj.load_model({str(checkpoint)!r})
    print(jax.config.jax_compilation_cache_dir)
jax.jit(lambda x: x + 1)(1)
"""
    said = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=tmp_path
    )
    folder = tmp_path / "rwkv-jax" / "programs"
    assert said.stdout.split() == ["None", "own", str(folder), "None", str(folder)]
    assert list(folder.glob("*-cache"))


def test_a_long_wait_for_the_compiler_says_so(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys.modules.get("ipykernel"))
    said, deadline = "", time.monotonic() + 30
    with progress.notice("Compiling a step"):
        while "Compiling a step" not in said and time.monotonic() < deadline:
            time.sleep(0.1)
            said += capsys.readouterr().err
    assert "Compiling a step" in said


def test_a_step_that_keeps_nothing_is_awaited_too(lm, monkeypatch):
    awaited, wait = [], jax.block_until_ready
    monkeypatch.setattr(jax, "block_until_ready", lambda x: awaited.append(x.shape[1]) or wait(x))
    engine = Engine(lm._reader.replicas, tuning=lm._reader.replicas.tuning.with_steps(1, 16))
    engine.submit(Read(np.ones(64, np.int32)))
    while engine.step():
        assert engine.tokens_read == sum(awaited)
    assert engine.tokens_read == 64


def test_a_large_batch_lets_the_idle_pool_go(lm, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_BESIDE_A_POOL", 1)
    twin, texts = as_on_a_gpu(lm), random_ids([3, 40, 5, 9, 2, 7])
    spare = twin._reader.replicas.runner()._spare
    alone = [twin.generate(text, max_tokens=5, temperature=0).tokens for text in texts]
    assert len(spare) == 1
    assert [out.tokens for out in twin.generate(texts, max_tokens=5, temperature=0)] == alone
    assert not spare

"""Bursts give what single steps do, which other tests hold to the oracle."""

import gc
import itertools
import pickle
import weakref

import jax
import pytest

import rwkv_jax as rj
from rwkv_jax.tasks.generate import batch, bursts
from tests.checks import assert_equal, numbers
from tests.tasks.generate.test_generate import LETTERS

SAMPLING = {"seed": 3, "top_p": 0.95, "frequency_penalty": 0.1, "penalty_decay": 0.9, "end_ids": ()}


@pytest.fixture
def compare(lm, monkeypatch):
    """Runs a function with single steps and in bursts, checks that they agree, and returns the results."""

    def run(generate, bursting=True):
        wanted, calls, send = generate(), [], bursts.Bursts._send
        with monkeypatch.context() as patch:
            patch.setattr(bursts, "_pays", lambda: True)
            patch.setattr(bursts.Bursts, "_send", lambda *arguments: calls.append(send(*arguments)))
            got = generate()
        assert bool(calls) == bursting
        for one, other in zip(got, wanted, strict=True):
            assert (one.text, one.tokens) == (other.text, other.tokens)
            assert one.finish_reason == other.finish_reason
            assert_equal(*((o.logprobs, o.end_logprob, numbers(o.snapshot)) for o in (one, other)))
            assert_equal(one.snapshot._sampler, other.snapshot._sampler)
        return got

    return run


def test_rows_finish_in_any_way_at_any_place(lm, compare):
    prompts, options = ["a", "b", "c", "d"], SAMPLING | {"temperature": lambda step: 1 + step / 9}
    free = [out.tokens for out in lm.generate(prompts, max_tokens=40, **options)]
    options |= {"max_tokens": [0, 37, 40, 40], "stop": [[], [], [free[2][20]], []]}
    options["end_ids"] = [[], [], [], [free[3][18]]]
    results = compare(lambda: lm.generate(prompts, **options))
    assert [out.finish_reason for out in results] == ["length", "length", "stop", "end"]
    after = [out.snapshot for out in results]
    compare(
        lambda: lm.generate([""] * 4, after=after, max_tokens=bursts.STEPS, end_ids=(), seed=[0, 1, 2, 3])
    )


@pytest.mark.parametrize("length", [5, bursts.STEPS, bursts.STEPS + 1, 40])
def test_a_stop_string_or_a_closed_stream_takes_back_the_tokens_after_it(lm, compare, length):
    options = SAMPLING | LETTERS | {"max_tokens": 70}
    text = lm.generate("a", **options).text[:length]

    def closed():
        stream = lm.stream("a", **options)
        assert "".join(itertools.islice(stream, length)) == text
        stream.close()
        return stream.result

    results = compare(lambda: [lm.generate("a", stop=text, **options), closed()])
    assert [len(out.tokens) for out in results] == [length, length]


def test_a_batch_with_stop_strings_takes_single_steps(lm, compare):
    compare(lambda: lm.generate(["a"] * 4, stop="ab", **SAMPLING, **LETTERS), bursting=False)


def test_results_outlive_the_weights(lm, monkeypatch):
    wanted = lm.generate("a", n=4, max_tokens=3, **SAMPLING)
    monkeypatch.setattr(batch, "_EAGER_ROWS", 2)
    own = rj.LanguageModel(jax.tree.map(lambda weight: weight.copy(), lm.model), lm.tokenizer)
    got, embedding = own.generate("a", n=4, max_tokens=3, **SAMPLING), weakref.ref(own.model.embedding)
    del own
    gc.collect()
    assert embedding() is None
    assert [one.snapshot.id for one in got] == [one.snapshot.id for one in wanted]


def test_a_large_batchs_snapshots_are_cut_when_used_and_survive_pickling(lm, monkeypatch):
    wanted = lm.generate(["a", "b", "c", "d"], max_tokens=3, **SAMPLING)
    monkeypatch.setattr(batch, "_EAGER_ROWS", 2)
    got = lm.generate(["a", "b", "c", "d"], max_tokens=3, **SAMPLING)
    got[1].tokens.clear()
    got[2] = pickle.loads(pickle.dumps(got[2]))
    for one, other in zip(got, wanted, strict=True):
        assert isinstance(one.snapshot, rj.Snapshot) and one.snapshot is one.snapshot
        assert one.snapshot.id == other.snapshot.id and one.snapshot.n_tokens == 4

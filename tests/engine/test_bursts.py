"""Bursts give what single steps do, which other tests hold to the oracle."""

import gc
import itertools
import pickle
import weakref

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.engine import programs, stops
from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.request import Decode, Start
from rwkv_jax.engine.runner import Runner
from rwkv_jax.engine.sampler import PLAIN
from rwkv_jax.model.split_state import SplitState
from rwkv_jax.model.stacked import unstacked
from rwkv_jax.tasks.generate.seeds import sampler_state
from rwkv_jax.text.streaming import TextStream
from tests.checks import as_on_a_gpu, assert_equal, assert_identical, numbers
from tests.tasks.generate.steering import ASKED, TOOLS, writing
from tests.tasks.generate.test_generate import LETTERS

SAMPLING = {"seed": 3, "top_p": 0.95, "frequency_penalty": 0.1, "penalty_decay": 0.9, "end_ids": ()}


@pytest.fixture(scope="module")
def bursting(lm):
    return as_on_a_gpu(lm)


@pytest.fixture
def bursts(monkeypatch):
    sent, send = [], Batch.send
    monkeypatch.setattr(Batch, "send", lambda self: (burst := send(self)) and (sent.append(burst) or burst))
    return sent


@pytest.fixture
def compare(lm, bursting):
    """Runs a function with single steps and in bursts, checks that they agree, and returns the results."""

    def run(generate):
        wanted, got = generate(lm), generate(bursting)
        for one, other in zip(got, wanted, strict=True):
            assert (one.text, one.tokens) == (other.text, other.tokens)
            assert one.finish_reason == other.finish_reason
            assert_equal(*((o.logprobs, o.end_logprob, numbers(o.snapshot)) for o in (one, other)))
            assert_equal(one.snapshot._sampler, other.snapshot._sampler)
            assert one.snapshot._tail == other.snapshot._tail
        return got

    return run


def test_rows_finish_in_any_way_at_any_place(lm, compare):
    prompts, options = ["a", "b", "c", "d"], SAMPLING | {"temperature": lambda step: 1 + step / 9}
    free = [out.tokens for out in lm.generate(prompts, max_tokens=40, **options)]
    options |= {"max_tokens": [0, 37, 40, 40], "stop": [[], [], [free[2][20]], []]}
    options["end_ids"] = [[], [], [], [free[3][18]]]
    results = compare(lambda lm: lm.generate(prompts, **options))
    assert [out.finish_reason for out in results] == ["length", "length", "stop", "end"]
    after = [out.snapshot for out in results]
    compare(lambda lm: lm.generate([""] * 4, after=after, max_tokens=8, end_ids=(), seed=[0, 1, 2, 3]))


def test_no_state_is_left_lagging_when_a_burst_ends(lm, monkeypatch):
    read_one, lagging = programs._read_one, as_on_a_gpu(lm, burst=3)  # No other test's program.

    def write_late(model, token, states, true, fed, goes_on, mode):
        """As the fused blocks may, it writes a row's state only when it must."""
        x, true, _ = read_one(model, token, true, None, fed, goes_on, mode)
        waits = fed & goes_on
        return x, jax.tree.map(lambda old, new: jax.numpy.where(waits, old.T, new.T).T, states, true), true

    prompts = ["a", "b", "c", "d"]
    free = [out.tokens for out in lm.generate(prompts, max_tokens=12, **SAMPLING)]
    options = SAMPLING | {"max_tokens": [0, 9, 12, 12], "stop": [[], [], [free[2][7]], []]}
    options["end_ids"] = [[], [], [], [free[3][9]]]
    wanted = lm.generate(prompts, **options)
    monkeypatch.setattr(programs, "_no_lags", lambda state, *_: state.layers)
    monkeypatch.setattr(programs, "_read_one", write_late)
    for got, exact in zip(lagging.generate(prompts, **options), wanted, strict=True):
        assert_equal(numbers(got.snapshot), numbers(exact.snapshot))


def test_a_row_brings_its_own_tables_to_a_seat_that_another_has_left(bursting):
    options = SAMPLING | {"max_tokens": 9, "seed": None, "frequency_penalty": 2, "batch_size": 1}
    after = [out.snapshot for out in bursting.generate(["a", "b"], **options | {"seed": 0})] * 2
    free = [bursting.generate("", after=each, **options).tokens for each in after]
    ends = [[], [], [free[0][4]], []]
    outs = bursting.generate([""] * 4, after=after, **options | {"end_ids": ends})
    assert [out.tokens for out in outs] == [*free[:2], free[0][: free[0].index(free[0][4])], free[1]]
    outs = bursting.generate(["a"] * 3, **options | {"seed": [0] * 3, "end_ids": [[], range(256), []]})
    assert [len(out.tokens) for out in outs] == [9, 0, 9]


def test_states_enter_and_leave_a_batch_that_holds_them_split(bursting, compare, monkeypatch):
    monkeypatch.setattr(Runner, "lags", lambda _, rows: rows == 4)
    compare(lambda lm: lm.generate(list("abcde"), max_tokens=[3, 9, 2, 30, 5], **SAMPLING))

    runner = bursting._reader.replicas.runner()
    state = jax.tree.map(lambda leaf: np.random.default_rng(0).random(leaf.shape, "f4"), runner.empty.state)
    batch, request = Batch(runner, 1), Decode(Start(state, None), PLAIN, sampler_state((0,), 0, None))
    batch.seat([(request, [request.after])], None)
    for size in (4, 1):
        batch = batch.resized(size)
        assert isinstance(batch.rows.state, SplitState) == (size == 4)
        assert_identical(unstacked(batch.take(batch.seats[request])[0].state), state)


@pytest.mark.parametrize("length", [1, 8, 9, 40])
def test_a_stop_string_or_a_closed_stream_takes_back_the_tokens_after_it(lm, compare, length):
    options = SAMPLING | LETTERS | {"max_tokens": 70}
    text = lm.generate("a", **options).text[:length]

    def closed(lm):
        stream = lm.stream("a", **options)
        assert "".join(itertools.islice(stream, length)) == text
        stream.close()
        return stream.result

    results = compare(lambda lm: [lm.generate("a", stop=text, **options), closed(lm)])
    assert [len(out.tokens) for out in results] == [length, length]


def test_no_tokens_at_all_may_follow_a_long_prompt(bursting):
    stream = bursting.stream("a" * 600, max_tokens=0)
    assert list(stream) == [] and stream.result.finish_reason == "length"
    assert_equal(numbers(stream.result.snapshot), numbers(bursting.read("a" * 600)))


@pytest.mark.parametrize("n", [None, 1])
def test_an_error_in_the_last_row_is_raised(lm, n):
    with pytest.raises(rj.RWKVError, match="banned"):
        lm.generate("a", grammar='start: "aab"', banned_tokens=[ord("b")], n=n)


def test_a_stream_may_be_closed_at_once_and_twice(lm):
    stream = lm.stream("abc")
    stream.close()
    stream.close()
    assert list(stream) == [] and stream.result.tokens == []
    assert_equal(numbers(stream.result.snapshot), numbers(lm.read("abc")))


def test_stop_strings_do_not_slow_a_batch(bursting, compare, bursts):
    options = SAMPLING | LETTERS | {"max_tokens": 40}
    texts = [out.text for out in bursting.generate(["a"] * 4, **options)]
    free = len(bursts)
    # The second's last bytes occur, though the whole of it does not.
    options["stop"] = [[texts[0][10:13]], ["!" + texts[1][3:20]], ["never"], [texts[3][30:32], "ever"]]
    bursting.generate(["a"] * 4, **options)
    assert free == 5 and len(bursts) - free <= free + 2
    results = compare(lambda lm: lm.generate(["a"] * 4, **options))
    assert [out.finish_reason for out in results] == ["stop", "length", "length", "stop"]


def test_short_replies_free_their_rows(bursting, compare, bursts):
    lengths = [80, *[8] * 12]
    bursting.generate(["a"] * 13, max_tokens=lengths, **SAMPLING)
    assert len(bursts) <= 11  # With batches that wait for their longest row, 13.
    compare(
        lambda lm: lm.generate([chr(97 + row) * row for row in range(13)], max_tokens=lengths, **SAMPLING)
    )


class Words:
    """A tokenizer's bytes, with tokens that hold whole stops, parts of characters, and nothing."""

    words = (b"", b"a", b"b", b"ab", b"ba", b"abab", b"\xc3", b"\xa9", b"a\xc3\xa9b", b"b" + b"a" * 40)

    def token_bytes(self, id_):
        return self.words[id_]


may_stop = jax.jit(stops.may_stop)


@settings(max_examples=200)
@given(
    st.lists(st.text("abé\ufffd", min_size=1, max_size=10), min_size=1, max_size=3),
    st.lists(st.integers(0, 9), max_size=12),
)
def test_the_device_halts_wherever_the_text_stops(strings, tokens):
    text, table, recent = (
        TextStream(Words(), tuple(strings)),
        stops.stop_table(strings),
        stops.last_bytes(b"")[None],
    )
    for token in tokens:
        found, recent = may_stop(table[None], recent, stops.spellings(Words(), 10), np.array([token]))
        text.push(token)
        if text.stopped:
            assert found[0]
            return
        if found[0] and token < 9:
            assert any(len(stop.encode()) > stops.DEPTH or "\ufffd" in stop for stop in strings)


def test_results_outlive_the_weights_and_survive_pickling(lm, bursting):
    wanted = bursting.generate("a", n=4, max_tokens=3, **SAMPLING)
    own = as_on_a_gpu(rj.LanguageModel(jax.tree.map(lambda weight: weight.copy(), lm.model), lm.tokenizer))
    got, embedding = own.generate("a", n=4, max_tokens=3, **SAMPLING), weakref.ref(own.model.embedding)
    del own
    gc.collect()
    assert embedding() is None
    got[2] = pickle.loads(pickle.dumps(got[2]))
    assert got[1].snapshot.state is got[1].snapshot.state
    assert [one.snapshot.id for one in got] == [one.snapshot.id for one in wanted]


@pytest.mark.parametrize(
    "options",
    [
        writing(">abcdefg</think") | {"template": "g1-think", "tool_choice": "required"},
        writing(">abcdefgmpqr") | {"template": "g1-think", "tool_choice": "required", "thinking_budget": 11},
        writing("```json"),
    ],
)
def test_a_chat_draws_in_bursts_until_a_grammar_takes_over(compare, bursts, options):
    (reply,) = compare(lambda lm: [lm.chat(ASKED, tools=TOOLS, parallel_tool_calls=False, seed=0, **options)])
    assert len(reply.tool_calls) == 1
    assert {burst.is_watched for burst in bursts} == {False, True}

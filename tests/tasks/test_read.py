"""`lm.read`, `lm.read_iter`, `lm.snapshot` and `lm.restore`."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.snapshots import factory
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal, assert_identical, numbers, random_ids


def assert_has_read(lm, tensors, snapshot, ids, state=None):
    logits, state = oracle.forward(tensors, ids, state)
    assert_equal((rj.export_state(lm.model, snapshot.state), snapshot.logits), (state, logits[-1]))


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_a_batch_of_unequal_texts_matches_the_oracle(tensors, model, mode):
    lm, texts = (
        rj.LanguageModel(model, mode=mode),
        random_ids([3, 0, 150, 16, *range(5, 16), 70, 90, 100, 600]),
    )
    for ids, snapshot in zip(texts, lm.read(texts), strict=True):
        assert_has_read(lm, tensors, snapshot, [0, *ids])
        assert (snapshot.n_tokens, snapshot.parent) == (len(ids), None)


def test_the_kernel_reads_padded_rows(trusted_kernel, tmp_path):
    write_pth(tmp_path / "m.pth", tensors := oracle.random_tensors(layers=1, heads=1, size=64))
    lm, (ids,) = rj.load(tmp_path / "m.pth", dtype="bfloat16", mode="pallas"), random_ids([70])
    wanted = oracle.forward(tensors, [0, *ids])[0][-1]
    assert np.abs(lm.read(ids).logits - wanted).max() < 0.02 * np.abs(wanted).max()


@settings(max_examples=10)
@given(st.lists(st.integers(0, 70), min_size=2, max_size=4))
def test_split_equals_whole(lm, lengths):
    parts, snapshot = [np.array(part, int) for part in random_ids(lengths)], None
    for part in parts:
        before, snapshot = snapshot, lm.read(part, after=snapshot)
        assert snapshot.parent == (before and before.id)
    assert_equal(numbers(snapshot), numbers(lm.read(np.concatenate(parts))))
    assert snapshot.n_tokens == sum(lengths)


def test_each_text_may_follow_its_own_snapshot(lm, tensors, tmp_path):
    lm.read("second").save(tmp_path / "s")
    results = lm.read(["a", "b", "c"], after=[lm.read("first"), tmp_path / "s", None])
    for snapshot, text in zip(results, [b"\0firsta", b"\0secondb", b"\0c"], strict=True):
        assert_has_read(lm, tensors, snapshot, list(text))


def test_the_start_token_is_read_once_and_after_a_state_without_logits(lm, tensors):
    assert_has_read(lm, tensors, lm.read("ab", start_token=False), [97, 98])
    assert lm.read("", start_token=False).logits is None
    state = lm.read("context").state
    arrays = rj.export_state(lm.model, state)
    assert_has_read(lm, tensors, lm.read("a", after=lm.snapshot(state)), [0, 97], arrays)
    assert_has_read(lm, tensors, lm.read("a", after=lm.snapshot(state), start_token=False), [97], arrays)
    assert_has_read(lm, tensors, lm.read("a", after=lm.snapshot(state, logits=np.zeros(256))), [97], arrays)


def test_a_tuned_state_file_can_be_followed(lm, tensors, tmp_path):
    matrices = np.random.default_rng(0).normal(size=(2, 2, 16, 16)).astype(ml_dtypes.bfloat16)
    write_pth(tmp_path / "t.pth", {f"blocks.{i}.att.time_state": m for i, m in enumerate(matrices)})
    state = [part for matrix in matrices for part in (np.zeros(32), matrix, np.zeros(32))]
    assert_has_read(lm, tensors, lm.read("a", after=tmp_path / "t.pth"), [0, 97], state)


def test_using_a_snapshot_never_changes_it(lm):
    snapshot = lm.read("context", metadata={"tags": ["x"]})
    before = jax.tree.map(np.array, numbers(snapshot))
    for _ in range(2):
        lm.generate("", after=snapshot, max_tokens=3)
        lm.generate("", after=snapshot, max_tokens=3, beams=2)
        lm.score(["a", "bc"], after=snapshot)
        assert lm.read("", after=snapshot).metadata == {}
    assert_identical(numbers(snapshot), before)
    assert snapshot.metadata == {"tags": ["x"]}


def test_a_wrapped_state_outlives_the_donation_of_its_source(lm):
    state = rj.forward(lm.model, [[1, 2, 3]])[1]
    wanted, snapshot = jax.tree.map(np.array, state), lm.snapshot(state)
    jax.tree.map(lambda leaf: leaf.delete(), state)
    assert_identical(snapshot.state, wanted)


@pytest.mark.parametrize("every", [None, 7, 16])
def test_read_iter_gives_each_prefix_in_order(lm, tensors, every):
    texts, after = random_ids([20, 0, 32, 5, 70]), lm.read("x")
    wanted = [
        (row, count)
        for row, ids in enumerate(texts)
        for count in [*(range(every, len(ids), every) if every else ()), len(ids)]
    ]
    for origin, opening in ((None, [0]), (after, [0, 120])):
        results = list(lm.read_iter(iter(texts), every=every, after=origin))
        assert [(row, snapshot.n_tokens - len(opening) + 1) for row, snapshot in results] == wanted
        for (row, count), (_, snapshot) in zip(wanted, results, strict=True):
            assert_has_read(lm, tensors, snapshot, opening + texts[row][:count])


def test_read_iter_takes_only_a_window_of_an_endless_source(lm):
    taken = itertools.count()
    results = lm.read_iter(f"text {n}" for n in taken)
    assert [row for row, _ in itertools.islice(results, 100)] == list(range(100))
    assert next(taken) <= 100 + 256


def test_texts_share_steps_of_a_few_sizes(lm, steps):
    lm.read(random_ids([10] * 64))
    assert len(steps) <= 4
    lm.read(random_ids(range(0, 1500, 37)))
    assert len({step.size for step in steps}) <= 4


def test_another_models_snapshot_is_refused_everywhere_by_name(lm, other_lm, tmp_path):
    theirs = other_lm.read("text")
    theirs.save(tmp_path / "s")
    (tmp_path / "in.txt").write_text("a")
    for use in (
        lambda: lm.restore(tmp_path / "s"),
        lambda: lm.read("a", after=theirs),
        lambda: lm.read_iter(["a"], after=theirs),
        lambda: lm.score("a", after=theirs),
        lambda: lm.score_choices("a", ["b"], after=theirs),
        lambda: lm.score_files(tmp_path / "in.txt", None, after=theirs),
        lambda: lm.generate("a", after=[theirs]),
        lambda: lm.stream("a", after=theirs),
        lambda: lm.chat([{"role": "user", "content": "a"}], after=theirs),
    ):
        with pytest.raises(
            rj.RWKVError, match=f"other.pth.*{other_lm.fingerprint}.*random.pth.*{lm.fingerprint}"
        ):
            use()
    forced = lm.restore(tmp_path / "s", force=True)
    assert_identical(numbers(lm.read("", after=forced)), numbers(theirs))


def test_force_does_not_cover_other_shapes(lm, tmp_path):
    write_pth(tmp_path / "m.pth", oracle.random_tensors(layers=1))
    small = rj.load(tmp_path / "m.pth")
    with pytest.raises(rj.RWKVError, match="3 arrays"):
        lm.restore(small.snapshot(rj.init_state(small.model, 1)), force=True)


def test_the_same_weights_in_another_dtype_are_the_same_model(lm, checkpoint):
    assert rj.load(checkpoint, dtype="bfloat16").restore(lm.read("a")).n_tokens == 1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda lm, s: lm.read(["a", "b"], after=[s]), "1 snapshots for 2 texts"),
        (lambda lm, s: lm.read_iter(["a"], after=[s, s]), "2 snapshots for 1 texts"),
        (lambda lm, s: list(lm.read_iter(iter("ab"), after=[s])), "`after` has fewer entries"),
        (lambda lm, s: lm.read("a", after=s.state), "lm.snapshot"),
        (lambda lm, s: lm.read(["a", [256]]), "Text 1.*256"),
        (lambda lm, s: lm.read_iter("a", every=0), "every is 0"),
        (lambda lm, s: lm.read("a", metadata="x"), "must be a dict"),
        (lambda lm, s: lm.snapshot(s.state.fork(2)), "batch of 1"),
        (lambda lm, s: lm.snapshot(s.state, logits=np.zeros((1, 256))), r"shape \(256,\)"),
        (lambda lm, s: lm.restore("absent"), "no snapshot"),
    ],
)
def test_mistakes_are_named(lm, use, message):
    with pytest.raises(rj.RWKVError, match=message):
        use(lm, lm.read("x"))


def test_snapshots_of_one_form_are_checked_against_the_weights_once(model, monkeypatch):
    lm, checks, check = rj.LanguageModel(model), [], factory.check_state
    monkeypatch.setattr(factory, "check_state", lambda *arguments: checks.append(check(*arguments)))
    snapshots = lm.read(["a", "b", "c"])
    lm.read(["d", "e", "f"], after=snapshots)
    assert len(checks) == 1
    for _ in range(2):
        with pytest.raises(rj.RWKVError, match="batch of 1"):
            lm.snapshot(snapshots[0].state.fork(2))

"""States as values: choosing, joining and blending rows, and other tools' layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from tests.checks import assert_equal


def assert_same(got, wanted):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), got, wanted)


def rows(state, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], state)


@pytest.fixture(scope="module")
def state(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), rj.init_state(model, 3))


@pytest.mark.parametrize(
    ("index", "wanted"),
    [
        (1, [1]),
        (-1, [2]),
        (np.uint8(2), [2]),
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([2, -3, 2], [2, 0, 2]),
        (np.array([True, False, True]), [0, 2]),
    ],
)
def test_indexing_keeps_the_batch_axis(state, index, wanted):
    assert_same(state[index], rows(state, wanted))
    assert_same(jax.jit(lambda s: s[index])(state), rows(state, wanted))


def test_a_traced_index_works_and_gives_nan_out_of_range(state):
    choose = jax.jit(lambda s, index: s[index])
    assert_same(choose(state, -1), rows(state, [2]))
    assert_same(choose(state, jnp.array([1, 0])), rows(state, [1, 0]))
    assert np.isnan(choose(state, 3).layers[0].wkv).all()


def test_stacking_undoes_splitting(state):
    assert_same(rj.State.stack(row for row in state), state)
    assert_same(jax.jit(rj.State.stack)([state[:2], state[2]]), state)


def test_forking_repeats_each_row(state):
    assert_same(jax.jit(lambda s: s.fork(2))(state), rows(state, [0, 0, 1, 1, 2, 2]))


def test_mixing_is_a_weighted_sum(state):
    a, b = rows(state, [0]), rows(state, [1])
    assert_equal(rj.State.mix([a, b]), jax.tree.map(lambda x, y: (x + y) / 2, a, b))
    assert_equal(jax.jit(rj.State.mix)([a, b], [2.0, -0.5]), jax.tree.map(lambda x, y: 2 * x - y / 2, a, b))
    slopes = jax.grad(lambda w: rj.State.mix([a, b], w).layers[0].wkv[0, 0, 1, 2])(jnp.ones(2))
    assert_equal(slopes, state.layers[0].wkv[:2, 0, 1, 2])


def test_a_state_with_some_layers_left_out_still_works(state):
    some = rj.State((None, *state.layers[1:]))
    assert some[0].fork(4).batch == 4
    assert f"{len(state.layers) - 1} of {len(state.layers)} layers" in repr(some)


def test_fla_swaps_the_axes_of_the_matrices(model, state):
    ours, theirs = (rj.export_state(model, state[1], layout=layout) for layout in ("rwkv", "fla"))
    assert_same(theirs, [array.transpose(0, 2, 1) if array.ndim == 3 else array for array in ours])
    assert_same(rj.import_state(model, theirs, layout="fla"), state[1])


def test_a_tuned_state_has_the_matrices_and_no_shifts(model, state):
    tensors = rj.export_state(model, state[1], layout="tuned")
    assert_same(tensors, {f"blocks.{i}.att.time_state": s.wkv[1] for i, s in enumerate(state.layers)})
    back = rj.import_state(model, tensors | {"emb.weight": np.ones(3)}, layout="tuned")
    for got, wanted in zip(back.layers, state[1].layers, strict=True):
        assert_same(got.wkv, wanted.wkv)
        assert not got.att_shift.any() and not got.ffn_shift.any()


def test_mistakes_are_named(model, state):
    tuned = rj.export_state(model, state[0], layout="tuned")
    first = "blocks.0.att.time_state"
    for call, message in [
        (lambda: state[3], "no row 3"),
        (lambda: state[[0, -4]], "no row -4"),
        (lambda: state[jnp.array([7])], "no row 7"),
        (lambda: state[2**32], "no row 4294967296"),
        (lambda: state[0.5], "Cannot choose rows"),
        (lambda: state[0, 1], "Cannot choose rows"),
        (lambda: state[[True]], "Cannot choose rows"),
        (lambda: state.fork(0), "positive integer"),
        (lambda: rj.State.stack([]), "no states"),
        (lambda: rj.State.stack(state), "list of states"),
        (lambda: rj.State.stack([state, None]), "item 1 is a NoneType"),
        (lambda: rj.State.stack([state, rj.State(state.layers[1:])]), "differ in their layers"),
        (lambda: rj.State.mix([state, state[0]]), "differ in their layers or shapes"),
        (lambda: rj.State.mix([state, state], [1.0]), "each of the 2 states"),
        (lambda: rj.State.mix([state], [np.nan]), "finite"),
        (lambda: rj.import_state(model, tuned), 'layout="tuned"'),
        (lambda: rj.import_state(model, list(tuned.values()), layout="tuned"), "found list"),
        (lambda: rj.import_state(model, {first: tuned[first]}, layout="tuned"), "lacks blocks.1"),
        (
            lambda: rj.import_state(model, tuned | {"blocks.9.att.time_state": 0}, layout="tuned"),
            "has blocks.9",
        ),
        (lambda: rj.import_state(model, tuned | {first: tuned[first][1:]}, layout="tuned"), "has shape"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            call()

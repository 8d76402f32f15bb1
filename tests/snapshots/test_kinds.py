"""The stored form of the other architectures' states."""

import numpy as np

import rwkv_jax as rj
from rwkv_jax.model.hybrid import MixerState
from rwkv_jax.model.rwkv4 import Rwkv4State
from rwkv_jax.model.rwkv5 import Rwkv5State
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.model.stacked import StackedState, unstacked
from rwkv_jax.ops.attention import Cache
from tests.checks import assert_identical
from tests.snapshots.samples import FROZEN


def every_kind():
    random = np.random.RandomState(0)

    def noise(*shapes):
        return [random.standard_normal((1, *shape)).astype(np.float32) for shape in shapes]

    vector, matrix, slots = (4,), (2, 2, 2), (3, 1, 2)
    return rj.State(
        (
            Rwkv4State(*noise(*[vector] * 5)),
            Rwkv5State(*noise(vector, matrix, vector)),
            MixerState(*noise(vector, matrix)),
            Cache(*noise(slots, slots), np.array([7], np.int32), np.array([True])),
        )
    )


def test_the_frozen_snapshot_opens_and_a_store_keeps_it(tmp_path):
    frozen, wanted = rj.Snapshot.load(FROZEN / "snapshot-v1-kinds"), every_kind()
    store = rj.SnapshotStore(tmp_path)
    store.update({str(key): frozen for key in range(9)})
    for state in (frozen.state, store["8"].state):
        assert list(map(type, state.layers)) == list(map(type, wanted.layers))
        assert_identical(state, wanted)


def test_stacked_states_of_one_shape_keep_their_own_classes():
    arrays = vars(every_kind().layers[1]).values()
    for kind in (Rwkv5State, BlockState):
        (layer,) = unstacked(StackedState.of(rj.State((kind(*arrays),)))).layers
        assert type(layer) is kind

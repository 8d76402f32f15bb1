"""The NNX modules, against the NumPy oracle and the pure functions."""

import importlib
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import rwkv_jax as rj
from rwkv_jax.model.forward import embed
from rwkv_jax.model.model import named_weights
from tests import hybrid_oracle, oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal, assert_identical, random_ids
from tests.test_docs import blocks

try:
    from flax import nnx
except ImportError:
    nnx = None
else:
    from rwkv_jax.integrations.nnx import RWKV, RWKVBlock

needs_nnx = pytest.mark.skipif(nnx is None, reason="this Flax's NNX cannot be imported with this JAX")
TOKENS = np.array(random_ids([7, 7]))


@pytest.mark.skipif(nnx is not None, reason="NNX works here")
def test_a_flax_that_does_not_fit_this_jax_names_the_extra():
    with pytest.raises(rj.RWKVError, match=r"pip install '\.\[nnx\]'"):
        importlib.import_module("rwkv_jax.integrations.nnx")


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """One layer, since compiling a gradient is most of these tests' time."""
    tensors, path = oracle.random_tensors(layers=1), tmp_path_factory.mktemp("model") / "shallow.pth"
    write_pth(path, tensors)
    return path, tensors


def surprise(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()


def train(net, loss, wrt, steps=1):
    @nnx.jit
    def step(net, optimizer):
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, wrt))(net)
        optimizer.update(net, gradients)
        return value

    optimizer = nnx.Optimizer(net, optax.sgd(0.05), wrt=wrt)
    return [float(step(net, optimizer)) for _ in range(steps)]


@needs_nnx
def test_an_optimizer_takes_the_step_of_the_pure_functions(shallow):
    model, tensors = rj.load_model(shallow[0], dtype="float32"), shallow[1]
    net = nnx.merge(*nnx.split(RWKV(model)))
    logits, state = net(TOKENS, rj.init_state(model, 2))
    assert_equal(net(TOKENS, state)[0][0], oracle.forward(tensors, np.tile(TOKENS[0], 2))[0][7:])
    assert_equal(rj.head(model, net.hidden_states(TOKENS, rj.init_state(model, 2))[0]), logits)

    gradients = jax.jit(jax.grad(lambda model: surprise(rj.forward(model, TOKENS, state)[0])))(model)
    train(net, lambda net: surprise(net(TOKENS, state)[0]), nnx.Param)
    assert_equal(
        jax.tree.map(lambda old, new: (np.array(old) - np.array(new)) / 0.05, model, net.model), gradients
    )


@needs_nnx
def test_small_updates_to_a_bfloat16_model_are_kept(shallow):
    model = rj.load_model(shallow[0], dtype="bfloat16")
    for net in (RWKV(model), RWKVBlock(model)):
        before = jax.tree.map(np.array, nnx.state(net, nnx.Param))
        nnx.Optimizer(net, optax.sgd(1e-4), wrt=nnx.Param).update(net, before)
        pairs = zip(jax.tree.leaves(before), jax.tree.leaves(nnx.state(net, nnx.Param)), strict=True)
        assert all((np.array(new) != old)[old != 0].all() for old, new in pairs)
    assert RWKV(model).model.dtype == "bfloat16"
    assert_identical(RWKV(model, param_dtype=None).model, model)


@needs_nnx
def test_an_adapter_trains_alone_over_quantised_weights(shallow):
    model = rj.add_lora(rj.load_model(shallow[0], quantize="int8"), jax.random.key(0), rank=2, alpha=2)
    net = RWKV(model)
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(nnx.state(net, nnx.Param)))
    losses = train(net, lambda net: surprise(net(TOKENS)[0]), nnx.LoRAParam, 3)
    assert losses[2] < losses[1] < losses[0]
    before, after = named_weights(model), named_weights(net.model)
    assert {name for name in before if not np.array_equal(before[name], after[name])} == set(
        rj.get_lora(model)
    )


@needs_nnx
@pytest.mark.parametrize("kind", ["tuned", "hybrid"])
def test_a_chain_of_blocks_is_the_model(model, tmp_path, kind):
    if kind == "tuned":
        model = rj.merge_state(model, rj.forward(model, TOKENS, rj.init_state(model, 2))[1][0])
    else:
        folder = hybrid_oracle.write_folder(tmp_path, hybrid_oracle.random_tensors("ra"))
        model = rj.load_model(folder, dtype="float32")
    assert_identical(nnx.clone(RWKV(model)).model, model)

    chain, states, state = [RWKVBlock(model, 0), RWKVBlock(model, -1)], [None, None], rj.init_state(model, 2)
    for lengths in np.array([[7, 4], [7, 7]]):
        wanted, state = rj.hidden_states(model, TOKENS, state, lengths=lengths)
        x, values = embed(model, TOKENS), None
        for index, block in enumerate(chain):
            x, states[index], values = block(x, states[index], first_values=values, lengths=lengths)
    assert_equal((model.last_norm(x), states), (wanted, state))


@needs_nnx
def test_a_block_trains_inside_another_network(model):
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.block = nnx.Embed(256, 32, rngs=rngs), RWKVBlock(model)

        def __call__(self, tokens):
            return self.embed.attend(self.block(self.embed(tokens))[0])

    net = Network(nnx.Rngs(0))
    losses = train(net, lambda net: surprise(net(TOKENS)), nnx.Param, 3)
    assert losses[2] < losses[1] < losses[0]
    assert not np.array_equal(net.block.weights.att.key.weight[...], model.layers[0].att.key.weight)


@needs_nnx
def test_mistakes_are_named(lm, model):
    x, state = np.zeros((2, 3, 32), np.float32), rj.init_state(model, 2)
    for mistake, message in [
        (lambda: RWKV(lm), "Expected a model"),
        (lambda: RWKVBlock(model, 2), "no layer 2"),
        (lambda: RWKVBlock(model)(x[..., :5]), r"\[B, T, 32\]"),
        (lambda: RWKVBlock(model, 1)(x), "first_values"),
        (lambda: RWKVBlock(model)(x, state), "this layer's state"),
        (lambda: RWKVBlock(model)(x[:1], state.layers[0]), "has shape"),
        (lambda: RWKVBlock(model)(x, mode="quick"), "no mode"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            mistake()


@needs_nnx
def test_each_packed_text_starts_from_a_merged_state(model):
    block = RWKVBlock(rj.merge_state(model, rj.forward(model, TOKENS[:1])[1][0]))
    x = np.random.default_rng(0).standard_normal((1, 6, 32), np.float32)
    packed = block(x, starts=np.arange(6)[None] % 3 == 0)[0]
    np.testing.assert_allclose(packed.reshape(2, 3, 32), block(x.reshape(2, 3, 32))[0], atol=1e-5)
    assert not np.allclose(packed[:, :3], RWKVBlock(model)(x[:, :3])[0], atol=1e-3)


@needs_nnx
def test_the_manuals_network_learns(tmp_path, monkeypatch):
    """It runs here, and not with the other examples, since those run with every JAX."""
    monkeypatch.chdir(tmp_path)
    (code,), names = blocks(Path(__file__).parents[2] / "docs/ecosystem.md", "py"), {}
    exec(code, names)
    assert names["losses"][-1] < 0.1 * names["losses"][0]
    saved = rj.load_model("trained.safetensors", dtype="float32")
    assert_identical(jax.tree.leaves(saved), jax.tree.leaves(names["net"].body.model))

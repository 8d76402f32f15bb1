"""A step of training, against the official recipe written out plainly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rwkv_jax as rj
from rwkv_jax.bench.timing import compilations
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.model.exchange import merge_state
from rwkv_jax.model.model import named_weights
from rwkv_jax.model.rwkv7 import TimeMix
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import make_optimizer, schedule
from rwkv_jax.training.placing import Learning
from rwkv_jax.training.settings import OptimizerTable
from rwkv_jax.training.step import Stepper
from tests.checks import assert_equal, random_ids
from tests.meshes.samples import make_model


@pytest.mark.parametrize(("accumulate", "remat"), [(1, False), (2, True)])
def test_the_gradient_is_that_of_the_whole_batchs_loss_and_penalty(model, accumulate, remat):
    random = np.random.default_rng(0)
    batch = Batch(*random.integers(256, size=(2, 4, 12), dtype=np.int32), *(random.random((2, 4, 12)) < 0.3))
    start = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), rj.init_state(model, 4))

    def plain(model):
        logits, state = rj.forward(model, batch.tokens, start, starts=batch.starts)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        loss, square = (x.mean(where=batch.counted) for x in (losses, logits.max(-1) ** 2))
        return loss + 0.05 * square, (loss, state)

    gradients, wanted = jax.jit(jax.grad(plain, has_aux=True))(model)
    own = jax.tree.map(jnp.copy, model)
    stepper = Stepper(own, optax.sgd(1.0), remat=remat, accumulate=accumulate, logit_penalty=0.1)
    after, loss, norm = stepper.step(stepper.begin(own)._replace(carried=start), batch)
    assert_equal(
        (loss, after.carried, norm),
        (*wanted, np.linalg.norm(np.concatenate(jax.tree.leaves(gradients), None))),
    )
    assert_equal(jax.tree.map(np.subtract, named_weights(model), after.weights), named_weights(gradients))


class LearntStart(TimeMix):
    def empty_state(self, batch):
        state = super().empty_state(batch)
        return state.replace(att_shift=state.att_shift + self.mix_r)


class Handing(rj.blocks.Block):
    """It hands on one of its weights, and changes it."""

    def begin(self, tokens):
        return self.ffn.mix * jnp.ones((*tokens.shape, 1))

    def __call__(self, x, shared, state, span, mode):
        x, _, state = super().__call__(x, shared, state, span, mode)
        return x, shared + x, state


def with_own_parts():
    model = make_model(layers=3)
    layers = (Handing(**vars(layer)).replace(att=LearntStart(**vars(layer.att))) for layer in model.layers)
    return model.replace(layers=tuple(layers))


def with_a_tuned_start():
    model = make_model("rwkv7a")
    return merge_state(model, jax.tree.map(lambda x: x + 0.3, rj.init_state(model, 1)))


def with_an_adapter_in_the_middle():
    model = rj.add_lora(make_model(layers=3), jax.random.key(0), rank=2, alpha=2, layers=1)
    return rj.set_lora(model, jax.tree.map(lambda x: x + 0.1, rj.get_lora(model)))


def some_rows():
    tokens = np.array(random_ids([6, 6]), np.int32)
    return Batch(tokens, tokens[::-1] + 3, np.zeros((2, 6), bool), tokens % 5 > 0)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (with_own_parts, {}),
        (with_a_tuned_start, {"remat": False}),
        (with_an_adapter_in_the_middle, {"method": "lora", "accumulate": 2}),
    ],
)
def test_steps_by_stages_equal_those_of_one_program(make, options):
    model, batch, table = make(), some_rows(), OptimizerTable(epsilon=1e-3, clip=0.1, weight_decay=0.5)
    optimizer = make_optimizer(table, lambda step: 0.1 / (1 + step))
    stepper = Stepper(model, optimizer, mode="rnn", **options)

    def loss_of(weights):
        logits, _ = rj.forward(stepper.model(weights), batch.tokens, mode="rnn")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return losses.mean(where=batch.counted)

    @jax.jit
    def plain(weights, state):
        loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, state = optimizer.update(
            gradients, state, weights, norm=(norm := optax.tree.norm(gradients))
        )
        return Learning(optax.apply_updates(weights, updates), state, None), loss, norm

    learning = stepper.begin(model)
    for _ in range(2):
        wanted = jax.block_until_ready(plain(*learning[:2]))
        assert_equal(stepper.evaluate(learning.weights, batch, None)[0] / batch.counted.sum(), wanted[1])
        learning, _, norm = got = stepper.step(learning, batch)
        assert jax.tree.structure(got) == jax.tree.structure(wanted) and norm > table.clip
        assert_equal(got, wanted)


def test_like_layers_share_programs_that_compile_once():
    model = jax.device_put(make_model(layers=5, vocab_size=260), jax.devices()[0])
    learning = (stepper := Stepper(model, optax.sgd(0.1), mode="rnn")).begin(model)
    with compilations() as compiled:
        for _ in range(2):
            learning, *_ = stepper.step(learning, some_rows())
    # For the first layer, the later ones and the head.
    assert ["".join(compiled).count(name) for name in ("forward", "backward", "update")] == [2, 3, 3]


@pytest.mark.parametrize("remat", [True, False])
def test_a_forward_pass_copies_neither_weights_nor_what_layers_share(remat):
    model, returned = with_an_adapter_in_the_middle(), []
    stepper = Stepper(model, optax.sgd(0.1), method="lora", mode="rnn")

    def trace(program, *arguments, **static):
        results = program.eval_shape(*arguments, **static)
        returned.append(jax.tree.leaves(results))
        return results

    weights = stepper._by_stage(rj.get_lora(model))
    saved, _ = stepper._forward(trace, weights, some_rows(), None, keeps=not remat)
    flows = [given[2] for given, _ in saved]
    assert len(flows) == 3 and all(shared is flows[0][1] for _, shared in flows)
    assert [len(each) > 2 for each in returned] == [False, not remat, not remat]
    matrices = {x.shape for x in jax.tree.leaves(model.layers) if x.ndim == 2 and min(x.shape) > 8}
    assert not {x.shape for x in jax.tree.leaves(returned)} & matrices


def test_the_optimiser_is_the_official_one(model):
    table = OptimizerTable(warmup_steps=2, weight_decay=0.5, final_learning_rate=0.02)
    optimizer = make_optimizer(table, schedule(table, 0.1, 6))
    weights, random = named_weights(model), np.random.default_rng(0)
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    wanted = {name: np.array(x, np.float64) for name, x in weights.items()}
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step, rate in enumerate([0.001, 0.0505, 0.1, 0.06 + 0.04 * 0.5**0.5, 0.06], 1):
        gradients = {name: step * random.standard_normal(x.shape, np.float32) for name, x in weights.items()}
        changes, state = update(gradients, state, weights, norm=optax.tree.norm(gradients))
        weights = optax.apply_updates(weights, changes)
        norm = np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in gradients.values()))
        for name, x in wanted.items():
            g, official = gradients[name] / norm, official_name(name)
            first[name], second[name] = 0.9 * first[name] + 0.1 * g, 0.99 * second[name] + 0.01 * g * g
            adam = first[name] / (1 - 0.9**step) / np.sqrt(second[name] / (1 - 0.99**step))
            decay = 0.5 * x if x.ndim == 2 and official.endswith(".weight") else 0
            x -= rate * (2 if official.endswith("att.w0") else 1) * (adam + decay)
    assert_equal(weights, wanted)

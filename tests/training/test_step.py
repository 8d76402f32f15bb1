"""A step of training, against the official recipe written out plainly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.model.model import named_weights
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import make_optimizer, schedule
from rwkv_jax.training.settings import OptimizerTable
from rwkv_jax.training.step import Stepper
from tests.checks import assert_equal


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
    assert_equal((loss, after.carried, norm), (*wanted, optax.tree.norm(gradients)))
    assert_equal(jax.tree.map(jnp.subtract, named_weights(model), after.weights), named_weights(gradients))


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

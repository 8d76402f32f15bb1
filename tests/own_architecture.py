"""An architecture from outside the package, with a state of its own and a value that every layer changes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rwkv_jax import blocks


class Memory(struct.PyTreeNode):
    mean: jax.Array
    ffn_shift: jax.Array


class GatedMean(struct.PyTreeNode):
    forget: blocks.Dense
    value: blocks.Dense
    output: blocks.Dense

    points = ("state",)

    def __call__(self, x, shared, state, span, mode, hook):
        def step(mean, gate, value):
            return (mean + gate * (value - mean),) * 2

        # The softmax is over channels that a mesh may have split.
        inputs = jax.nn.sigmoid(self.forget(x)), 8 * jax.nn.softmax(self.value(x))
        y, mean = blocks.recur(step, inputs, state.mean, span, hook)
        total = y if shared is None else shared + y
        return self.output(total.astype(x.dtype)), total, state.replace(mean=mean)

    def empty_state(self, batch):
        return Memory(*jnp.zeros((2, batch, self.value.shape[0])))


def register():
    def block(config, index):
        square = blocks.Dense(blocks.weight_of(config.width, config.width))
        return blocks.stock_block(config, index).replace(att=GatedMean(square, square, square))

    blocks.register_architecture("gated-mean", block)


def logits(model, tokens):
    """The same in float64 NumPy, a token at a time."""
    model = jax.tree.map(lambda x: np.array(x, np.float64), model)
    means, shifts, found = *np.zeros((2, len(model.layers), model.config.width)), []

    def norm(x, part):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * part.weight + part.bias

    for token in tokens:
        x, total = norm(model.embedding[token], model.first_norm), 0
        for i, layer in enumerate(model.layers):
            h, att, ffn = norm(x, layer.att_norm), layer.att, layer.ffn
            value = np.exp(att.value.weight @ h)
            means[i] += (8 * value / value.sum() - means[i]) / (1 + np.exp(-att.forget.weight @ h))
            x = x + att.output.weight @ (total := total + means[i])
            f = norm(x, layer.ffn_norm)
            x = x + ffn.value.weight @ np.maximum(ffn.key.weight @ (f + (shifts[i] - f) * ffn.mix), 0) ** 2
            shifts[i] = f
        found.append(model.head.weight @ norm(x, model.last_norm))
    return np.array(found)

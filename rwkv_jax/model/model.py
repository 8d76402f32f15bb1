"""The tree of a model's weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float

from rwkv_jax.display import markup
from rwkv_jax.display.words import byte_size, counted, shortened
from rwkv_jax.errors import UsageError
from rwkv_jax.model import hybrid, rwkv4, rwkv5, rwkv6, rwkv7, rwkv7a  # noqa: F401  (Each registers itself.)
from rwkv_jax.model.architectures import find_architecture
from rwkv_jax.model.block import Block
from rwkv_jax.model.config import Config, title
from rwkv_jax.model.hooks import Hooks, serialised_without_hooks
from rwkv_jax.model.layers import Norm, weight_of
from rwkv_jax.model.projections import Dense, LoRA, Projection
from rwkv_jax.model.quantized import is_quantized


@serialised_without_hooks
class Model(struct.PyTreeNode):
    """Weights, as a pytree. `config`, `mesh` and `dtype`, that of the arithmetic, are static."""

    embedding: Float[Array, "V D"]
    first_norm: Norm | None
    layers: tuple[Block, ...]
    last_norm: Norm | hybrid.RMSNorm
    head: Projection
    config: Config = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    start: tuple[Float[Array, "H value key"], ...] | None = None  # A tuned state that was merged in.
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)
    hooks: Hooks = Hooks()  # Those of the embedding.

    def __repr__(self) -> str:
        if self._holds_weights:
            return self._summary()
        found = jax.tree.leaves_with_path(self, is_leaf=_is_shape)
        leaves = ((path_name(path), leaf) for path, leaf in found)
        lines = (f"    {name}: {_brief(leaf)}" for name, leaf in leaves)
        return "\n".join([f"A tree in the shape of {self._summary()}", *lines])

    @property
    def _holds_weights(self) -> bool:
        """A tree with a model's structure may hold anything, such as norms or an optimiser's mask."""
        is_array = isinstance(self.embedding, jax.Array | np.ndarray | jax.core.Tracer)
        is_table = is_array and self.embedding.shape[1:] == (self.config.width,)
        return is_table and all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self))

    @property
    def _patched(self) -> list[str]:
        own = [
            f"layers.{i}.{point}" for i, layer in enumerate(self.layers) for point, _ in layer.hooks.functions
        ]
        return [point for point, _ in self.hooks.functions] + own

    def _summary(self) -> str:
        c = self.config
        mesh = f", data={self.mesh.shape['data']}, model={self.mesh.shape['model']}" if self.mesh else ""
        return (
            f"Model({c.architecture}, {c.layers} layers, width {c.width}, {c.heads} heads of {c.head_size}, "
            f"vocabulary {c.vocab_size}, {self.dtype}{mesh})"
        )

    def _repr_html_(self) -> str | None:
        return model_card("Model", self) if self._holds_weights else None


def _is_shape(node: Any) -> bool:
    return type(node) is tuple and bool(node) and all(isinstance(size, int) for size in node)


def _brief(leaf: Any) -> str:
    if isinstance(leaf, np.dtype) or not hasattr(leaf, "dtype"):
        return shortened(repr(leaf), 100)
    is_small = isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.size <= 8
    return str(leaf) if is_small else f"{leaf.dtype}{list(leaf.shape)}"


def model_card(heading: str, model: Model, *more: tuple[str, str]) -> markup.Html:
    c, leaves = model.config, jax.tree.leaves(model)
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, LoRA))
    kinds = sorted({x.kind for x in jax.tree.leaves(model, is_leaf=is_quantized) if is_quantized(x)})
    size = byte_size(sum(leaf.size * leaf.dtype.itemsize for leaf in leaves))
    heads = "" if c.base == "rwkv4" else f", {counted(c.heads, 'head')} of {c.head_size}"
    patches = model._patched
    rows = [
        ("shape", f"{counted(c.layers, 'layer')}, width {c.width}{heads}, vocabulary {c.vocab_size:,}"),
        ("weights", ", ".join([f"{count_weights(model):,} in {size}", *kinds])),
        ("arithmetic", str(model.dtype)),
        *{("adapter", f"rank {len(x.down)}, alpha {x.alpha:g}"): 0 for x in parts if isinstance(x, LoRA)},
        *[("patched", shortened(", ".join(patches), 200))] * bool(patches),
    ]
    return markup.card(heading, title(c), markup.facts([*rows, *more]))


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise UsageError(
            f"Expected a model, and found a {type(model).__name__}. "
            "Pass the result of `load_model` or `init_model`, or a LanguageModel's `.model`."
        )


def outline(config: Config, dtype: np.dtype) -> Model:
    """A model whose weights have shapes and no values; `map_weights` fills it."""
    table = weight_of(config.vocab_size, config.width)
    norm = Norm(weight_of(config.width), weight_of(config.width))
    block = find_architecture(config.architecture).block
    layers = tuple(block(config, index) for index in range(config.layers))
    if odd := [layer for layer in layers if not isinstance(layer, Block)]:
        raise UsageError(
            f"The architecture {config.architecture} made a {type(odd[0]).__name__}, not a Block."
        )
    if config.hybrid:
        return Model(table, None, layers, layers[0].att_norm, Dense(table), config, dtype)
    start = (weight_of(config.heads, config.head_size, config.head_size),) * config.layers
    return Model(table, norm, layers, norm, Dense(table), config, dtype, start if config.tuned else None)


def stock_block(config: Config, index: int) -> Block:
    """That layer of the architecture's base, with shapes and no values: a start for a block of your own."""
    return find_architecture(config.base).block(config, index)


def stock_config(config: Config) -> Config:
    """The config itself, or for a user's architecture that of its base."""
    is_stock = find_architecture(config.architecture).is_stock
    return config if is_stock else dataclasses.replace(config, architecture=config.base)


def map_weights(change: Callable[[str, Array], Any], model: Model) -> Model:
    """Replace each weight, given its name (such as "layers.3.att.key.weight") and itself."""
    return jax.tree.map_with_path(lambda path, weight: change(path_name(path), weight), model)


def named_weights(model: Model) -> dict[str, Array]:
    return {path_name(path): weight for path, weight in jax.tree.leaves_with_path(model)}


def count_weights(model: Model) -> int:
    parts = jax.tree.leaves(model, is_leaf=lambda node: is_quantized(node) or isinstance(node, Hooks))
    return sum(part.size for part in parts if not isinstance(part, Hooks))


def split_name(name: str) -> tuple[int | None, str]:
    """A weight's layer, if it is in one, and its name within that layer."""
    if not name.startswith("layers."):
        return None, name
    _, index, rest = name.split(".", 2)
    return int(index), rest


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")

"""Applying adapters to a model as it loads: merged into its tensors, or left apart."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.adapter_files import is_ours, peft_settings, stated_alpha
from rwkv_jax.checkpoints.adapter_layouts import Pair, Whole, sort_tensors
from rwkv_jax.checkpoints.blends import Choice, Lora, Source, read_choices
from rwkv_jax.checkpoints.containers import Container, Tensor, open_container
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.errors import CheckpointError
from rwkv_jax.hub import Wanted, find_file
from rwkv_jax.model.lora import block_projections, map_projections
from rwkv_jax.model.model import Model, named_weights
from rwkv_jax.model.projections import LoRA

_PATTERNS = ("adapter*.safetensors",), ("*.safetensors",), ("adapter_model.bin",), ("*.pth", "*.st")
_ADAPTER = Wanted("adapter", CheckpointError, _PATTERNS, (), peft_settings)
_VECTORS_BY_HEAD = re.compile(r"\.time_(decay|faaaa|first)$")


class _Product(NamedTuple):
    """W += alpha / rank * up @ down."""

    pair: Pair
    alpha: float
    merge: bool

    @property
    def rank(self) -> int:
        return self.pair.down.shape[0]

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pair.down.read().astype(np.float32), self.pair.up.read().astype(np.float32)


class _Mixture(NamedTuple):
    """W = keep * W + share * tensor."""

    tensor: Tensor
    keep: float
    share: float


@dataclasses.dataclass
class Adapter:
    """The changes that any number of files make, in their order, by the official name of the weight."""

    paths: list[Path] = dataclasses.field(default_factory=list)
    products: dict[str, list[_Product]] = dataclasses.field(default_factory=dict)
    mixtures: dict[str, list[_Mixture]] = dataclasses.field(default_factory=dict)
    # The weights that are changed in place by files whose factors stay apart.
    changed: set[str] = dataclasses.field(default_factory=set)

    def merges_into(self, name: str) -> bool:
        return name in self.mixtures or any(product.merge for product in self.products.get(name, ()))


def open_adapter(source: Lora | None, empty: Model) -> Adapter:
    """Check, from the headers alone, that every tensor has a place in such a model and a known strength."""
    adapter = Adapter()
    shapes = {official_name(name): weight.shape for name, weight in named_weights(empty).items()}
    matrices = {official_name(f"{name}.weight") for name in block_projections(empty)}
    for choice in read_choices(source):
        with _opened(choice.path, adapter) as container:
            stated = stated_alpha(container)
            pairs, wholes = sort_tensors(container, shapes, matrices)
            if not pairs and (choice.blends is None or not wholes):
                raise CheckpointError("it has no LoRA factors, such as blocks.0.att.key.lora_A.")
            alphas = {name: _alpha(choice, stated, name, pair) for name, pair in pairs.items()}
            mixtures = {name: _mixture(choice, name, whole) for name, whole in wholes.items()}
        for name, mixture in mixtures.items():
            if is_ours(container) and not mixture.keep:  # It was saved with whatever was merged into it.
                adapter.products[name] = [x for x in adapter.products.get(name, ()) if not x.merge]
        products = [(name, pair, alphas[name]) for name, pair in pairs.items()]
        if choice.pissa is not None:
            with _opened(choice.pissa, adapter) as container:
                starts, _ = sort_tensors(container, shapes, matrices, start=True)
                if odd := starts.keys() ^ pairs.keys():
                    raise CheckpointError(f"only one of it and the trained file has factors for {min(odd)}.")
            products += [(name, pair, -pair.down.shape[0]) for name, pair in starts.items()]
        for name, pair, alpha in products:
            if alpha:
                # Only the large matrices can keep their factors apart.
                merge = choice.merge or name not in matrices
                adapter.products.setdefault(name, []).append(_Product(pair, alpha, merge))
        for name, mixture in mixtures.items():
            if mixture.share:
                adapter.mixtures.setdefault(name, []).append(mixture)
        if not choice.merge:
            adapter.changed |= {name for name, _, alpha in products if alpha} - matrices
            adapter.changed |= {name for name, mixture in mixtures.items() if mixture.share}
    return adapter


def merged_tensor(name: str, values: np.ndarray, adapter: Adapter, *, every: bool = True) -> np.ndarray:
    """The model's tensor of that official name, as the adapter changes it.

    Without `every`, it leaves out the factors that are to stay apart.
    """
    # Whole tensors come first, so that factors mean the same whether they are merged or not.
    for tensor, keep, share in adapter.mixtures.get(name, ()):
        theirs = tensor.read().astype(np.float32).reshape(values.shape)
        values = keep * values.astype(np.float32) + share * theirs
    for product in adapter.products.get(name, ()):
        if every or product.merge:
            down, up = product.factors()
            values = values.astype(np.float32) + product.alpha / product.rank * (up @ down)
    return values


def attach_adapter(model: Model, adapter: Adapter) -> Model:
    """Add the factors that stay apart. Several become one of a higher rank, which trains and saves as any."""
    apart = {name: [x for x in products if not x.merge] for name, products in adapter.products.items()}
    alphas = {product.alpha for products in apart.values() for product in products}
    # A model has one alpha, so any other is folded into its factors.
    is_plain = len(alphas) == 1 and min(alphas) > 0 and max(map(len, apart.values())) == 1
    ranks = {name: sum(product.rank for product in products) for name, products in apart.items()}
    alpha = float(min(alphas) if is_plain else max(ranks.values(), default=1))
    changed = tuple(sorted(adapter.changed))

    def adapt(projection: str, base: Any) -> Any:
        if not (products := apart.get(name := official_name(f"{projection}.weight"))):
            return base
        downs, ups = zip(*(product.factors() for product in products), strict=True)
        gains = [(x.alpha / x.rank) / (alpha / ranks[name]) for x in products]
        up = np.concatenate([gain * up for gain, up in zip(gains, ups, strict=True)], 1)
        return LoRA(base, jnp.asarray(np.concatenate(downs)), jnp.asarray(up), alpha, changed)

    return map_projections(adapt, model)


@contextlib.contextmanager
def _opened(source: Source, adapter: Adapter) -> Iterator[Container]:
    container = open_container(find_file(source, _ADAPTER))
    adapter.paths.append(container.path)
    try:
        yield container
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use {container.path} as an adapter: {error}") from None


def _alpha(choice: Choice, stated: float | None, name: str, pair: Pair) -> float:
    if choice.pissa is not None:
        return pair.down.shape[0]
    for alpha in (choice.blend(name), choice.alpha, stated if choice.blends is None else None):
        if alpha is not None:
            return alpha
    if choice.blends is not None:
        raise _unmatched(f"{name}, the place of {pair.name}")
    raise CheckpointError(
        'it does not state its alpha. Give the lora_alpha that it was trained with, as lora={"path": FILE, '
        '"alpha": 32} or --lora FILE,alpha=32. For PiSSA, name init_pissa.pth as pissa instead.'
    )


def _mixture(choice: Choice, name: str, whole: Whole) -> _Mixture:
    if (share := choice.blend(name, whole.name)) is None:
        if choice.blends is not None and choice.alpha is None:
            raise _unmatched(whole.name)
        return _Mixture(whole.tensor, 0, 1)
    # web-rwkv's rule: a matrix is added, and a vector is interpolated.
    if sum(n > 1 for n in whole.tensor.shape) > 1 and not _VECTORS_BY_HEAD.search(name):
        return _Mixture(whole.tensor, 1, share)
    if not 0 <= share <= 1:
        warnings.warn(
            f"A blend's alpha of {share:g} also matches vectors in {choice.path}, and moves the model's "
            "beyond them. Give those an alpha from 0 to 1.",
            stacklevel=1,
        )
    return _Mixture(whole.tensor, 1 - share, share)


def _unmatched(what: str) -> CheckpointError:
    return CheckpointError(
        f"no blend's pattern matches {what}. To leave out what the patterns miss, begin the blends with "
        '{"pattern": ".*", "alpha": 0}.'
    )

"""`rwkv-jax info`."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import rwkv_jax
from rwkv_jax.cli.nvidia import unused_gpu
from rwkv_jax.cli.options import Dtype, Lora, Mesh, Mode, Quantize, TokenizerName, model_option
from rwkv_jax.errors import UsageError

if TYPE_CHECKING:
    from rwkv_jax.checkpoints.containers import Container
    from rwkv_jax.model.model import Model
    from rwkv_jax.ops.wkv7.modes import Heads

_ON_NEWER_PYTHON = (
    "3.11 gets no JAX after 0.10. Python 3.12 gets the kernels for NVIDIA GPUs from Ampere on: "
    "a faster recurrence, and fused reading and decoding"
)


def info(
    source: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: Annotated[str | None, model_option("A model to describe.")] = None,
    tokenizer: TokenizerName = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    lora: Lora = None,
    mode: Mode = "auto",
    mesh: Mesh = None,
) -> None:
    """Describe the devices and a model, or list the models that have an alias."""
    import jax

    from rwkv_jax.checkpoints.files import open_checkpoint
    from rwkv_jax.devices import make_mesh

    lines = [("versions", f"rwkv-jax {rwkv_jax.__version__}, JAX {jax.__version__}"), *_devices()]
    if (grid := make_mesh({} if mesh is None else mesh)) is not None:
        lines.append(("mesh", ",".join(f"{axis}={size}" for axis, size in grid.shape.items())))
    if name := model or source:
        container = open_checkpoint(name)
        lines += _describe(container, tokenizer, dtype, mode)
        lines += _as_loaded(container, dtype, quantize, lora, mode, grid, is_placed=mesh is not None)
    elif quantize is not None or lora:
        raise UsageError("--quantize and --lora describe a model. Name one.")
    else:
        lines += [*_how_it_runs(dtype, 64, mode), ("aliases", ", ".join(rwkv_jax.list_models()))]
    for label, text in lines:
        print(f"{label:13}{text}")


def _devices() -> Iterator[tuple[str, str]]:
    import jax

    from rwkv_jax.devices import cuda_capability, default_device, on_cpu

    try:
        kinds = Counter(device.device_kind for device in jax.devices())
    except RuntimeError as error:
        found = f" Unused: {gpu}." if (gpu := unused_gpu()) else ""
        raise UsageError(f"JAX cannot start: {error}{found}") from error
    yield "devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if unused := on_cpu() and unused_gpu():
        yield "unused", unused
    if sys.version_info < (3, 12) and (unused or any(cuda_capability(default_device()))):
        yield "python", _ON_NEWER_PYTHON


def _describe(
    container: "Container", tokenizer: str | None, dtype: str | None, mode: str
) -> Iterator[tuple[str, str]]:
    import jax
    import numpy as np

    from rwkv_jax.checkpoints.official import read_config
    from rwkv_jax.checkpoints.tokenizers import saved_tokenizer
    from rwkv_jax.model.config import kernel_head_size, kernel_heads, title
    from rwkv_jax.model.model import count_weights, outline
    from rwkv_jax.model.state import init_state
    from rwkv_jax.text import default_tokenizer_name

    c = read_config(container)
    empty = outline(c, np.dtype("float32"))
    state = jax.eval_shape(lambda: init_state(empty, 1))
    stored = " and ".join(sorted({getattr(x, "kind", x.dtype.name) for x in container.tensors.values()}))
    saved = getattr(saved_tokenizer(container), "name", None)
    size = sum(file.stat().st_size for file in container.shards or [container.path])
    yield "file", f"{container.path} ({size / 1e6:,.1f} MB, {stored})"
    yield "layout", container.layout
    yield "architecture", title(c) + (", with a tuned state" if c.tuned else "")
    yield "parameters", f"{count_weights(empty):,}"
    heads = f"{c.heads} heads of {c.head_size}, " if c.heads > 1 or c.architecture == "rwkv7" else ""
    yield "shape", f"{c.layers} layers, width {c.width}, {heads}feed-forward {c.ffn_width}"
    ranks = {name: getattr(c, f"{name}_rank") for name in ("shift", "decay", "rate", "value", "gate")}
    if c.layers - len(c.hybrid.attention if c.hybrid else ()) < 2:  # The first mixer has no use for it.
        del ranks["value"]
    if any(ranks.values()) and (not c.hybrid or kernel_head_size(c)):
        yield "ranks", ", ".join(f"{name} {rank}" for name, rank in ranks.items() if rank)
    if (h := c.hybrid) and h.attention:
        sizes = f"{h.query_heads} query and {h.key_heads} key heads of {h.head_size}"
        yield (
            "attention",
            f"{len(h.attention)} layers, {sizes}, a cache of {h.cache_size:,} tokens by default",
        )
    yield "vocabulary", str(c.vocab_size)
    yield (
        "tokenizer",
        tokenizer or saved or default_tokenizer_name(c.vocab_size) or "none; only ids can be scored",
    )
    yield (
        "state",
        f"{sum(leaf.dtype.itemsize * leaf.size for leaf in jax.tree.leaves(state)) / 1e6:,.2f} MB a sequence",
    )
    yield from _how_it_runs(dtype, kernel_heads(c), mode)


def _as_loaded(
    container: "Container",
    dtype: str | None,
    quantize: str | None,
    lora: Lora,
    mode: str,
    mesh: Any,
    is_placed: bool,
) -> Iterator[tuple[str, str]]:
    from rwkv_jax.checkpoints.adapters import open_adapter
    from rwkv_jax.checkpoints.official import read_config
    from rwkv_jax.checkpoints.quantized import plan_kinds
    from rwkv_jax.devices import on_cpu
    from rwkv_jax.model.dtypes import resolve_dtypes
    from rwkv_jax.model.model import outline
    from rwkv_jax.model.quantizing import spell_kinds, weight_bytes
    from rwkv_jax.model.sharding import check_mesh
    from rwkv_jax.ops import cpu

    empty = outline(read_config(container), resolve_dtypes(dtype, None)[0])
    check_mesh(empty.config, mesh)
    kinds = plan_kinds(container, empty, quantize)
    if spelling := spell_kinds(kinds, len(empty.layers)):
        yield "quantize", spelling
    if on_cpu() and "int8" in kinds.values():
        yield "int8 kernel", f"no ({obstacle})" if (obstacle := cpu.kernel_obstacle()) else "yes"
    yield "weights", f"{weight_bytes(empty, kinds) / 1e6:,.1f} MB on the device"
    adapter = open_adapter(lora, empty)
    if lora:
        yield (
            "adapters",
            f"factors for {len(adapter.products)} matrices, and {len(adapter.mixtures)} whole tensors",
        )
    yield "fused", _fusing(empty.replace(mesh=mesh if is_placed else None), mode)


def _fusing(empty: "Model", mode: str) -> str:
    """The verdict on a model with one number in the place of each weight, so that none need be read."""
    import jax
    import numpy as np

    from rwkv_jax.model.fusing import fusing_obstacle

    if mode not in ("auto", "pallas"):
        return f"no (they are not part of mode {mode})"
    zero = jax.device_put(np.zeros((), empty.dtype))
    model = jax.tree.map(lambda _: zero, empty)
    return f"no ({obstacle})" if (obstacle := fusing_obstacle(model)) else "yes"


def _how_it_runs(dtype: str | None, heads: "Heads", mode: str) -> Iterator[tuple[str, str]]:
    from rwkv_jax.model.dtypes import resolve_dtypes
    from rwkv_jax.ops.wkv7.modes import choose_mode, kernel_obstacle, kernels_here

    compute, _ = resolve_dtypes(dtype, None)
    obstacle = kernel_obstacle(compute, heads)
    yield "dtype", compute.name
    yield "mode", choose_mode(mode, compute, heads, 4096) + (f" ({obstacle})" if obstacle else "")
    if not obstacle and mode in ("auto", "pallas") and (kernels := kernels_here()):
        yield "kernels", kernels.name

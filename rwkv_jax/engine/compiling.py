"""Waiting for the compiler as little as possible, and saying so when there is a wait."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jaxlib
import xxhash
from jax._src import compilation_cache  # Its public module has no way to the cache itself.
from jax.experimental import serialize_executable
from zlib_ng import zlib_ng

from rwkv_jax import devices
from rwkv_jax.display.progress import notice
from rwkv_jax.ops.wkv7.modes import is_portable

_passed: set[Any] = set()


def begin_compiling(
    what: str, calls: Callable[[Callable[..., Any]], Any], sharding: Any, is_stock: bool
) -> Callable[[], list[Any]]:
    """Compile side by side the programs that `calls` passes, with their arguments, to the function given it.

    Static arguments are passed by name. Results are taken to lie at `sharding`. Returns a function that waits
    for the executables, and gives them in the order of the calls.

    JAX's cache finds a program only after tracing and lowering it, which for the fused kernels takes seconds.
    One that `is_stock` runs no code but this package's, so it is also kept under that code's digest.
    """
    device, pool = _device(sharding), ThreadPoolExecutor()
    cache = _cache(device) if is_stock else None
    started: dict[Any, tuple[Callable[[], Any], Any]] = {}
    order: list[Callable[[], Any]] = []

    def start(program: Any, arguments: Any, static: Any, name: str | None) -> tuple[Callable[[], Any], Any]:
        def lower() -> Any:  # On the caller's thread, since JAX's settings belong to a thread.
            return program.trace(*arguments, **static).lower()

        if name and (kept := _read(cache, name)):
            loading = pool.submit(_load, kept[0], device)
            return functools.cache(lambda: loading.result() or build(lower(), name)), kept[1]
        lowered = lower()
        return pool.submit(build, lowered, name).result, lowered.out_info

    def build(lowered: Any, name: str | None) -> Any:
        compiled = lowered.compile()
        if cache is not None and name:
            kept = serialize_executable.serialize(compiled), _shapes(lowered.out_info, None)
            with contextlib.suppress(OSError):  # A full disk costs only time.
                cache.put(name, zlib_ng.compress(pickle.dumps(kept), 1))
        return compiled

    def plan(program: Any, *arguments: Any, **static: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple(str(jax.typeof(leaf)) for leaf in leaves)
        if (key := (program, structure, types, *static.items())) not in started:
            name = (
                None if cache is None else _name(program.__name__, structure, types, static, sharding, device)
            )
            started[key] = start(program, arguments, static, name)
        executable, results = started[key]
        order.append(executable)
        return _shapes(results, sharding)

    def wait() -> list[Any]:
        with notice(f"Compiling {what}"):
            return [executable() for executable in order]

    try:
        with notice(f"Compiling {what}"):
            calls(plan)
    finally:
        pool.shutdown(wait=False)
    return wait


def has_passed(check: str, sharding: Any) -> bool:
    """Whether this process, or an earlier one with the same code and compiler, did `note_pass` here."""
    if (check, device := _device(sharding)) not in _passed and (cache := _cache(device)) is not None:
        with contextlib.suppress(OSError):
            return cache.get(_name(check, device)) is not None
    return (check, device) in _passed


def note_pass(check: str, sharding: Any) -> None:
    _passed.add((check, device := _device(sharding)))
    if (cache := _cache(device)) is not None:
        with contextlib.suppress(OSError):
            cache.put(_name(check, device), b"passed")


def _device(sharding: Any) -> jax.Device:
    return next(iter(sharding.device_set)) if sharding else devices.default_device()


def _cache(device: jax.Device) -> Any:
    return compilation_cache._get_cache(device.client) if _can_keep(device) else None


def _can_keep(device: jax.Device) -> bool:
    """Not if this package has been replaced on disk since it was imported."""
    is_on = device.platform == "gpu" and compilation_cache.is_persistent_cache_enabled()
    return is_on and _code_digest() == _IMPORTED_CODE


def _shapes(tree: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def _read(cache: Any, name: str) -> Any:
    """A serialised executable and its results' shapes. None if there is none, or it is damaged."""
    with contextlib.suppress(Exception):
        return pickle.loads(zlib_ng.decompress(cache.get(name)))


def _load(parts: Any, device: jax.Device) -> Any:
    """None if the device refuses it."""
    with contextlib.suppress(Exception):
        return serialize_executable.deserialize_and_load(*parts, device.client, [device])  # type: ignore[call-arg]


def _name(*call: Any) -> str:
    """It covers all that decides an executable: the call, the device, the compiler and this package."""
    *_, device = call
    settings = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    system = (
        device.device_kind,
        device.core_count,
        device.client.platform_version,
        os.environ.get("XLA_FLAGS"),
        is_portable(),
    )
    return f"rwkv_jax-{xxhash.xxh3_128_hexdigest(repr((call, system, settings, _IMPORTED_CODE)).encode())}"


def _code_digest() -> str:
    digest = xxhash.xxh3_128(f"{jax.__version__} {jaxlib.__version__}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_IMPORTED_CODE = _code_digest()

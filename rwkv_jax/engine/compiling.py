"""Waiting for the compiler as little as possible, and saying so when there is a wait."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import platformdirs

from rwkv_jax.display.progress import notice

_CACHE_BYTES = 2**32


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up or refused it."""
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:
        return
    folder = platformdirs.user_cache_path("rwkv-jax") / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # JAX would warn at every program.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if jax.config.jax_compilation_cache_max_size < 0:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if jax.config.jax_persistent_cache_min_compile_time_secs == 1:  # JAX's default.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def compile_all(what: str, calls: Callable[[Callable[..., Any]], Any], sharding: Any) -> None:
    """Compile side by side the programs that `calls` passes, with their arguments, to the function given it.

    Calling them would compile one after another. Their results are taken to lie at `sharding`.
    """
    compiling = {}
    with notice(f"Compiling {what}"), ThreadPoolExecutor() as pool:

        def plan(program: Any, *arguments: Any) -> Any:
            traced = program.trace(*arguments)
            if traced.jaxpr not in compiling:
                compiling[traced.jaxpr] = pool.submit(traced.lower().compile)
            return jax.tree.map(
                lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=sharding), traced.out_info
            )

        calls(plan)
        for future in compiling.values():
            future.result()

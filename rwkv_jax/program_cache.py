"""Keeping compiled programs on disk, so that a second process starts quickly."""

import contextlib
import os

import jax
import platformdirs

_CACHE_BYTES = 2**32


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up or refused it."""
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:
        return
    folder = platformdirs.user_cache_path("rwkv-jax") / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # What is in it will be run.
    if not os.access(folder, os.W_OK):  # JAX would warn at every program.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if jax.config.jax_compilation_cache_max_size < 0:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if jax.config.jax_persistent_cache_min_compile_time_secs == 1:  # JAX's default.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

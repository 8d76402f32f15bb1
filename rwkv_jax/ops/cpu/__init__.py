"""A CPU kernel for a few tokens times an int8 matrix. It is built at first use, if there is a compiler."""

import ctypes
import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import platformdirs
import xxhash
from jaxtyping import Array, Float, Int8

from rwkv_jax.display.progress import notice

MOST_TOKENS = 128  # With more, it pays to expand the matrix.
_ROWS, _LANES = 4, 8
_TARGET = "rwkv_jax_int8_product"
_SOURCE = Path(__file__).with_name("int8_product.cc")
_FLAGS = "-std=c++17", "-O3", "-DNDEBUG", "-shared", "-fPIC", "-pthread"


def fits(shape: tuple[int, int]) -> bool:
    return not (shape[0] % _ROWS or shape[1] % _LANES)


def int8_product(
    x: Float[Array, "... In"], codes: Int8[Array, "Out In"], scale: Float[Array, " Out"]
) -> Float[Array, "... Out"]:
    """In float32, for a matrix that `fits`, once `kernel_obstacle` has found nothing."""
    tokens = x.astype(jnp.float32).reshape(-1, codes.shape[1])
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((len(tokens), len(codes)), jnp.float32))
    return call(tokens, codes, scale.astype(jnp.float32)).reshape(*x.shape[:-1], len(codes))


@functools.cache
def kernel_obstacle() -> str | None:
    """Why the kernel cannot run here, or None once it is ready."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "it needs Linux on x86-64"
    digest = xxhash.xxh3_64_hexdigest(_SOURCE.read_bytes() + repr((_FLAGS, jaxlib.__version__)).encode())
    path = platformdirs.user_cache_path("rwkv-jax") / "kernels" / f"int8_product-{digest}.so"
    try:
        if not _is_whole(path):
            if (compiler := shutil.which("c++")) is None:
                return "there is no C++ compiler, `c++`, to build it"
            _build(compiler, path)
        library = ctypes.CDLL(str(path))
    except subprocess.CalledProcessError as error:
        return f"it did not compile: {error.stderr.strip():.300}"
    except OSError as error:
        return f"it could not be built or loaded: {error}"
    if not library.is_supported():
        return "it needs a CPU with AVX2"
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.int8_product), platform="cpu")
    return None


def _is_whole(path: Path) -> bool:
    """It ends with its own digest, since loading a library that was cut short kills the process."""
    data = path.read_bytes() if path.exists() else b""
    return data[-8:] == xxhash.xxh3_64_digest(data[:-8])


def _build(compiler: str, path: Path) -> None:
    """Other processes may build it too, so it appears whole."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with notice("Compiling the int8 kernel"), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        command = [compiler, *_FLAGS, "-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(draft)]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        draft.write_bytes((data := draft.read_bytes()) + xxhash.xxh3_64_digest(data))
        draft.replace(path)

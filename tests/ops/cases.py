"""The ways to run the recurrence, and inputs that are hard for it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

# bfloat16 rounds by up to 2^-8, and a result passes through a few such roundings.
BF16_ERROR = 8e-3


@pytest.fixture(
    params=["rnn-float32", "parallel-float32", "parallel-bfloat16", "pallas-bfloat16", "tpu-bfloat16"],
    name="way",
)
def way_fixture(request):
    mode, dtype = request.param.split("-")
    if mode == "pallas":
        request.getfixturevalue("kernel")
    with tpu_kernel() if mode == "tpu" else contextlib.nullcontext():
        yield "pallas" if mode == "tpu" else mode, dtype


@contextlib.contextmanager
def tpu_kernel(**settings):
    """Makes mode "pallas" the TPU kernel: on a TPU itself, and elsewhere under the interpreter."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).delenv("RWKV_JAX_KERNELS", raising=False)
        if jax.default_backend() != "tpu":
            # A GPU would skip the kernel's roundings, and wait for the host at each of its copies.
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            stack.enter_context(pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(**settings)))
        yield


def make(batch, length, heads, dtype="float32", case="mixed", size=64):
    random = np.random.default_rng(0)
    r, w, k, v, erase, rate = random.standard_normal(
        (6, batch, 1 if case == "repeat" else length, heads, size)
    )
    w = {"mixed": 3 * w - 2, "strong": w + 12, "repeat": w - 8}[case]
    log_w = -(1 if case == "strong" else np.exp(-0.5)) / (1 + np.exp(-w))
    erase /= np.linalg.norm(erase, axis=-1, keepdims=True)
    b = erase / (1 + np.exp(-rate - 3 * (case == "repeat")))
    x = [
        jnp.asarray(np.broadcast_to(t, (batch, length, heads, size)), dtype)
        for t in (r, log_w, k, v, -erase, b)
    ]
    return *x, jnp.asarray(random.standard_normal((batch, heads, size, size)), jnp.float32)

import contextlib
import functools
import gc
import os
import random
import secrets
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import rwkv_jax as rj
from rwkv_jax import cli, devices
from rwkv_jax.engine.worker import Worker
from tests import oracle
from tests.checkpoints.pth_writer import write_pth

# On a GPU, tuning may choose other kernels in each process, and some tests compare processes bit for bit.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# Tracing makes many objects, and looking for cycles among them takes a tenth of the time.
gc.set_threshold(100_000, 50, 100)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DATA = Path(os.environ.get("RWKV_JAX_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()


def pytest_sessionfinish():
    """pytest ends with a full collection, and xdist interrupts a worker that takes five seconds to end."""
    gc.freeze()


@pytest.fixture(autouse=True)
def same_seeds(request, monkeypatch):
    """Generating without a seed draws a new one each time, but the same ones in each run of a test."""
    monkeypatch.setattr(secrets, "randbits", random.Random(request.node.nodeid).getrandbits)


@pytest.fixture(scope="session")
def data():
    """The folder of reference checkpoints and text, which is kept outside the repository."""
    if not DATA.is_dir():
        if os.environ.get("RWKV_JAX_REQUIRE_DATA"):
            pytest.fail("The reference data is required, but ../shared/data is absent.")
        pytest.skip("needs the reference data in ../shared/data")
    return DATA


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Workers and the commands that they start share what they build, and leave the user's cache alone."""
    base = tmp_path_factory.getbasetemp()
    (folder := (base.parent if base.name.startswith("popen-") else base) / "cache").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_interpreters():
    """Pallas's interpreters call the host at each access. Most of their time would go to making arrays."""
    index = functools.cache(lambda value: jax.device_put(np.int32(value)))

    def call(*arguments, callback, **_):
        given = (index(int(x)) if (x.shape, x.dtype) == ((), np.int32) else np.array(x) for x in arguments)
        return jax.tree.map(np.asarray, callback(*given))

    with pytest.MonkeyPatch.context() as patch:
        if devices.on_cpu():
            patch.setattr("jax._src.callback.io_callback_impl", call)
        yield


@pytest.fixture(scope="session")
def tensors():
    return oracle.random_tensors()


@pytest.fixture(scope="session")
def checkpoint(tensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "random.pth"
    write_pth(path, tensors)
    return path


@pytest.fixture(scope="session")
def lm(checkpoint):
    return rj.load(checkpoint, dtype="float32")


@pytest.fixture(scope="session")
def model(lm):
    return lm.model


@pytest.fixture(scope="session")
def other_lm(tmp_path_factory):
    """Another model of the same shape."""
    path = tmp_path_factory.mktemp("model") / "other.pth"
    write_pth(path, oracle.random_tensors(seed=1))
    return rj.load(path, dtype="float32")


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """Runs a command line in this process, which has much compiled already, and in a new folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, input=None):
        result = CliRunner().invoke(cli.app, list(map(str, words)), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture
def command(checkpoint, invoke):
    """`invoke` in float32, with the small model unless another is named."""

    def run(name, *arguments, model=checkpoint, **options):
        return invoke(name, "--dtype=float32", *(["-m", model] if model else []), *arguments, **options)

    return run


@pytest.fixture
def steps(monkeypatch):
    """Every step that the engine reads."""
    noted, read = [], Worker._read
    monkeypatch.setattr(
        Worker, "_read", lambda self, step, give: noted.append(step) or read(self, step, give)
    )
    return noted


@pytest.fixture
def optimised(monkeypatch):
    """CI turns off the compiler's optimisations, which slows a test that computes more than it compiles."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def kernel():
    """Lets mode "pallas" run: on a GPU that has the kernels, and elsewhere under the Pallas interpreter."""
    with contextlib.ExitStack() as stack:
        if devices.cuda_capability(jax.devices()[0]) < (8, 0):
            if jax.__version_info__ < (0, 12, 1):
                if os.environ.get("RWKV_JAX_REQUIRE_KERNEL"):
                    pytest.fail("The kernel must be tested, but this JAX cannot interpret it.")
                pytest.skip("needs a GPU from Ampere on, or the interpreter of JAX 0.12.1")
            from jax.experimental.pallas import mosaic_gpu as plgpu

            stack.enter_context(plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()))
        yield


@pytest.fixture
def trusted_kernel(kernel, monkeypatch):
    """`kernel`, without a model's check of it, which takes the interpreter longer than most tests do."""
    if devices.on_cpu():
        monkeypatch.setattr("rwkv_jax.lm.check_kernel", lambda *_: None)


_KERNELS = jax.make_user_context()  # Part of every trace's key, so that none is shared between families.


@pytest.fixture
def portable(monkeypatch):
    """The portable kernels in the place of Hopper's."""
    monkeypatch.setenv("RWKV_JAX_KERNELS", "portable")
    with _KERNELS("portable"):
        yield


@pytest.fixture
def ampere(portable, monkeypatch):
    """Lowering for compute capability 8.6, which fails past that card's 99 KiB of shared memory."""
    from jax.experimental.mosaic.gpu import core, utils

    monkeypatch.setattr(devices, "cuda_capability", lambda device: (8, 6))
    monkeypatch.setattr(utils, "_infer_arch", lambda: (8, 6))
    monkeypatch.setattr(core, "_SMEM_SIZE_BOUND", 99 * 1024)

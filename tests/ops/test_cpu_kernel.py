"""The CPU's int8 kernel, against NumPy in float64 and against the plain path."""

import os
import platform
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.model.cpu_kernel import KernelRows
from rwkv_jax.ops import cpu
from tests.checks import assert_equal, assert_identical, random_ids

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("c++"),
    reason="needs Linux on x86-64, and a C++ compiler",
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        assert cpu.kernel_obstacle() is None
        yield


# The larger ones are shared among threads, and end in a short share.
@pytest.mark.parametrize("shape", [(4, 8), (1004, 520), (12, 40000)])
def test_each_token_gets_its_exact_product_whatever_is_beside_it(shape):
    random = np.random.default_rng(0)
    codes, scale = random.integers(-128, 128, shape, np.int8), random.uniform(0.5, 2, shape[0]).astype("f")
    x = random.normal(size=(8, shape[1])).astype("f")
    x[:, 0], codes[:, 0] = 1e6, 0  # Rounding the token to share a scale with this would lose the rest.
    x[7, 1] = np.nan
    whole = cpu.int8_product(x, codes, scale)
    assert_equal(whole[:7], x[:7].astype(float) @ codes.T * scale)
    assert np.isnan(whole[7]).all()
    for count in (1, 2, 4):
        assert_identical(cpu.int8_product(x[None, 2 : 2 + count], codes, scale), whole[2 : 2 + count])


def test_a_model_gives_what_it_gives_without_the_kernel_and_its_pure_functions_export(
    checkpoint, monkeypatch
):
    def results(lm):
        texts = random_ids([3, 9])
        outs = lm.generate(texts, max_tokens=5, seed=0, end_ids=[])
        return (
            [out.logprobs for out in outs],
            lm.score(texts).logprob,
            type(lm._reader.replicas.runner()._plain.head),
        )

    lm = rj.load(checkpoint, dtype="float32", quantize="int8")
    *fast, head = results(lm)
    monkeypatch.setattr(cpu, "kernel_obstacle", lambda: "no compiler")
    *plain, plain_head = results(rj.LanguageModel(lm.model))
    assert head is KernelRows is not plain_head
    assert_equal(fast, plain)
    monkeypatch.undo()
    exported = jax.export.export(jax.jit(lambda ids: rj.forward(lm.model, ids)[0]))(np.ones((1, 1), np.int32))
    assert "custom_call @rwkv_jax" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("compiler", "why"), [(None, "no C++ compiler"), ("echo broken >&2; exit 1", "broken")]
)
def test_without_a_working_compiler_it_says_why_and_leaves_nothing(compiler, why, tmp_path, monkeypatch):
    if compiler:
        (tmp_path / "c++").write_text(f"#!/bin/sh\n{compiler}")
        (tmp_path / "c++").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert why in cpu.kernel_obstacle.__wrapped__()
    assert not list((tmp_path / "cache").glob("*/kernels/*"))


def test_a_later_process_needs_no_compiler():
    command = [sys.executable, "-c", "from rwkv_jax.ops import cpu; print(cpu.kernel_obstacle())"]
    for changes in {}, {"PATH": ""}:
        assert subprocess.check_output(command, env=os.environ | changes, text=True) == "None\n"


def test_a_damaged_library_is_built_again_and_a_whole_one_is_not(tmp_path, monkeypatch):
    built = tmp_path / "built.so"
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", built]
    subprocess.run(command, input=b'extern "C" int is_supported() { return 0; }', check=True)
    (tmp_path / "c++").write_text(f'#!/bin/sh\nfor last; do :; done; cp {built} "$last"; echo >> {built}.log')
    (tmp_path / "c++").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "AVX2" in cpu.kernel_obstacle.__wrapped__()  # So it was loaded.
    (path,) = (tmp_path / "cache").glob("*/kernels/*")
    whole = path.read_bytes()
    for data in b"", whole[:1000], whole:
        path.unlink()  # This process has it mapped.
        path.write_bytes(data)
        assert "AVX2" in cpu.kernel_obstacle.__wrapped__() and path.read_bytes() == whole
    assert (tmp_path / "built.so.log").read_text() == "\n" * 3


def test_scales_may_have_been_cast_with_the_other_weights():
    scale = np.arange(4).astype("bfloat16")
    assert_identical(
        cpu.int8_product(np.ones(8), np.ones((4, 8), np.int8), scale), np.float32([0, 8, 16, 24])
    )

"""Assemble the portable kernels for an NVIDIA card that need not be present. It needs the `cuda` extra.

    python benchmarks/assemble.py 8.6

The argument is a compute capability. A process takes one, since Mosaic GPU keeps the first that it sees.
With MOSAIC_GPU_DUMP_PTXAS=1, the assembler reports each kernel's registers and spills.
"""

import functools
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.model import fusing_check
from rwkv_jax.model.model import map_weights, outline
from rwkv_jax.model.quantizing import quantize_matrix
from rwkv_jax.ops.wkv7 import check

SHARED_BYTES = 99 * 1024
TARGET = """platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{
cuda_compute_capability {{ major: {} minor: {} feature_extension: {} }}
core_count: 80 fpus_per_core: 128 clock_rate_ghz: 1.5
threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
registers_per_core_limit: 65536 registers_per_block_limit: 65536
shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376 shared_memory_per_core: 102400
block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
memory_bandwidth: 600000000000 l2_cache_size: 6291456 device_memory_size: 24000000000 }}"""


def programs() -> dict[str, tuple[Any, tuple[Any, ...]]]:
    x = jax.eval_shape(lambda: check.typical_inputs(8, 256, 32, jnp.bfloat16))
    model = outline(rj.Config(layers=2, width=2048, vocab_size=256), jnp.dtype("bfloat16"))
    layer = map_weights(lambda _, weight: jax.ShapeDtypeStruct(weight.shape, jnp.bfloat16), model).layers[1]
    read, one, many = (fusing_check.make_trial(layer, *shape) for shape in ((1, 128), (1, 1), (64, 1)))
    att, unquantised = one.layer.att, one
    key, value = (quantize_matrix(kind, jnp.float32(att.key.weight), "0" * 32) for kind in ("int8", "nf4"))
    one, many = (
        t._replace(layer=t.layer.replace(att=att.replace(key=key, value=value))) for t in (one, many)
    )
    ffn = read.layer.ffn
    in_int8 = ffn.replace(value=quantize_matrix("int8", jnp.float32(ffn.value.weight), "0" * 32))
    one = one._replace(layer=one.layer.replace(ffn=in_int8))
    in_fp8 = {
        n: quantize_matrix("fp8", jnp.float32(getattr(ffn, n).weight), "0" * 32) for n in ("key", "value")
    }
    read_fp8 = read._replace(layer=read.layer.replace(ffn=ffn.replace(**in_fp8)))
    skipping = functools.partial(fusing_check.fused_trial.__wrapped__, skips=True)
    return {
        "RWKV-7": (lambda *x: check.outcomes(*x, "pallas", False), x),
        "RWKV-7's gradient": (lambda *x: check.outcomes(*x, "pallas", True), x),
        "RWKV-5 and 6": (lambda *x: check._wkv6_outcomes(*x, "pallas", False), x),
        "fused reading": (fusing_check.fused_trial, (read,)),
        "fused reading in fp8": (fusing_check.fused_trial, (read_fp8,)),
        "fused decoding of one row": (skipping, (unquantised,)),
        "the same with whole matrices": (fusing_check.fused_trial, (unquantised,)),
        "fused decoding of one row, with int8 and NF4": (skipping, (one,)),
        "fused decoding of 64 rows, with the same": (fusing_check.fused_trial, (many,)),
    }


def assemble(major: int, minor: int) -> None:
    work = programs()
    target = TARGET.format(major, minor, "ACCELERATED_FEATURES" if major >= 9 else "NONE")
    card = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
    there = jax.sharding.SingleDeviceSharding(card.devices[0])
    with (
        mock.patch.object(devices, "cuda_capability", lambda _: (major, minor)),
        mock.patch.object(utils, "_infer_arch", lambda: (major, minor)),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", SHARED_BYTES),
    ):
        for name, (function, arguments) in work.items():
            shapes = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=there), arguments)
            lowered = jax.jit(getattr(function, "__wrapped__", function)).lower(*shapes)
            lowered.compile(devices.COMPILER_OPTIONS | {"xla_gpu_autotune_level": 0})
            print(f"sm_{major}{minor}: {name}", flush=True)


if __name__ == "__main__":
    (capability,) = sys.argv[1:]
    assemble(*map(int, capability.split(".")))

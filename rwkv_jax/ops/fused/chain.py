"""Several kernels as the stages of one launch, so that weights arrive while earlier stages still work.

A program waits only for those with lower numbers. NVIDIA's GPUs start those first, as CUB's scans also
assume, so no number of multiprocessors is too few.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Int

from rwkv_jax import devices
from rwkv_jax.ops.fused import pacing
from rwkv_jax.ops.fused.launch import flat, in_turn, kernel
from rwkv_jax.ops.wkv7.gpu_tiles import Ref
from rwkv_jax.ops.wkv7.modes import interpreting, is_portable

ROOM = 72 * 1024  # With this much shared memory, three programs share a multiprocessor.
_MOST_STAGES, _APART = 16, 32  # Each counter has a line of the cache to itself.

Counters = Int[Array, " 512"]
Wait = Callable[[], None]


def zero_counters() -> Counters | None:
    """None where a multiprocessor holds so few programs that one that waits would keep out one that works."""
    has_room = interpreting() or devices.cuda_capability(devices.default_device())[0] in (9, 10)
    return jnp.zeros(_MOST_STAGES * _APART, jnp.int32) if has_room else None


@dataclasses.dataclass(eq=False)
class Promised:
    """A stage's result, which later stages take like an array."""

    shape: tuple[int, ...]
    dtype: Any
    value: Array | None = None

    def __len__(self) -> int:
        return self.shape[0]


class _Stage(NamedTuple):
    body: Callable[..., None]
    programs: int
    arguments: Any
    results: Any
    scratch: Sequence[Any]
    reads: int


class Chain:
    """With no counters, each stage is a launch of its own, and its results are arrays.

    A launch counts up in the counters that it is given, and makes fresh ones for the next.
    """

    def __init__(self, counters: Counters | None = None) -> None:
        self.counters, self._stages = counters, list[_Stage]()

    def add(
        self,
        body: Callable[..., None],
        outputs: Any,
        programs: int,
        *arguments: Any,
        scratch: Sequence[Any] = (),
        reads: int = 0,
    ) -> Any:
        """`body` takes its program's number, a `Wait`, and references: arguments, outputs, scratch.

        It must wait before it reads what an earlier stage wrote, and before it writes. `reads` is
        the bytes of weights that a program asks for until then, if they are to be paced.
        """
        results = jax.tree.map(lambda like: Promised(like.shape, like.dtype), outputs)
        self._stages.append(_Stage(body, programs, arguments, results, scratch, reads))
        return self.run(results) if self.counters is None else results

    def run(self, results: Any = None) -> Any:
        """Launch the stages so far, and put arrays in the place of promises."""
        stages, self._stages = self._stages, []
        if stages:
            self._launch(stages)
        return jax.tree.map(_kept, results)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """For a stage with many small programs. In a chain, each would take as much room as the largest."""
        self.run()
        yield
        self.run()

    def _launch(self, stages: list[_Stage]) -> None:
        made = jax.tree.leaves([stage.results for stage in stages])
        taken = jax.tree.leaves([stage.arguments for stage in stages])
        given = list({id(leaf): leaf for leaf in taken if not any(leaf is own for own in made)}.values())
        programs, reads = [stage.programs for stage in stages], [stage.reads for stage in stages]
        counters = [jax.new_ref(self.counters)] if len(stages) > 1 else []

        def staged(inputs: list[Ref], counters: list[Ref], outputs: tuple[list[Ref], list[Ref]]) -> None:
            refs = dict(zip(map(id, [*given, *made]), [*inputs, *outputs[0]], strict=True))

            def work(index: int, program: Array) -> None:
                stage = stages[index]

                def wait() -> None:
                    if index:
                        _await(counters[0].at[pl.ds((index - 1) * _APART, _APART)], programs[index - 1])

                pacing.sleep(pacing.delay(programs, reads, index, program))
                arguments, results = jax.tree.map(lambda leaf: refs[id(leaf)], stage[2:4])
                pl.run_scoped(
                    functools.partial(stage.body, program, wait, *arguments, results), *stage.scratch
                )
                if index + 1 < len(stages):
                    _signal(counters[0].at[pl.ds(index * _APART, _APART)])
                for fresh in () if index else outputs[1]:
                    pl.when(program == 0)(functools.partial(_clear, fresh))

            in_turn(programs, work)

        staged.__name__ = "_".join(dict.fromkeys(stage.body.__name__ for stage in stages))
        grid = {"program": sum(programs)}
        values, fresh = kernel(staged, (made, counters), grid, sums=1024)(list(map(_kept, given)), counters)
        for promise, value in zip(made, values, strict=True):
            promise.value = value
        self.counters = fresh[0] if fresh else self.counters


def _kept(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Promised) else leaf


def _clear(counters: Ref) -> None:
    counters[...] = plgpu.layout_cast(jnp.zeros(counters.shape, jnp.int32), flat(counters.shape[0]))


def _signal(counter: Ref) -> None:
    def signal(_: Any, counter: Any) -> None:
        mgpu.warpgroup_barrier()
        mgpu.SemaphoreRef(mgpu.utils.memref_ptr(counter)).signal(1, memory_scope="gpu")

    if not interpreting():  # The interpreter runs programs one after another.
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(signal)(counter)


def _await(counter: Ref, count: int) -> None:
    def wait(_: Any, counter: Any) -> None:
        mgpu.SemaphoreRef(mgpu.utils.memref_ptr(counter)).wait(count, decrement=False, memory_scope="gpu")
        if not is_portable():  # Hopper's copies have their own view of memory.
            void = ir.Type.parse("!llvm.void")
            llvm.inline_asm(void, [], "fence.proxy.async.global;", "", has_side_effects=True)

    if not interpreting():
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(wait)(counter)

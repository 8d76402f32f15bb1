"""With the first step to take some fused kernels, comparing each kind of block with the plain one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rwkv_jax.engine.compiling import begin_compiling, has_passed, note_pass
from rwkv_jax.model import fusing_check
from rwkv_jax.model.model import Model
from rwkv_jax.ops.wkv7.modes import interpreting


class Kernels(NamedTuple):
    """What decides the kernels that a step takes."""

    rows: int
    length: int
    burst: int
    skips: bool


def begin_with_trials(
    what: str,
    calls: Callable[..., Any],
    sharding: Any,
    model: Model,
    place: Callable[[Any], Any],
    kernels: Kernels,
) -> Callable[[], list[Any]]:
    """`begin_compiling` for a fused step. Waiting for it raises if a trial fails."""
    if interpreting():  # A trial would take minutes.
        return begin_compiling(what, calls, sharding, True)
    rows, length, burst, skips = kernels
    shape = fusing_check.trial_shape(rows, length)
    trials = {
        check: place(fusing_check.make_trial(layer, *shape))
        for kind, layer in fusing_check.kinds_of_layer(model.layers).items()
        if not has_passed(check := f"{kind} {shape} {burst} {skips}", sharding)
    }

    def with_trials(call: Callable[..., Any]) -> None:
        calls(call)
        for trial in trials.values():
            call(fusing_check.plain_trial, trial, skips=skips)
            call(fusing_check.fused_trial, trial, skips=skips, burst=burst)

    def once_passed() -> list[Any]:
        executables = wait()
        for check, trial in reversed(trials.items()):
            *executables, plain, fused = executables
            fusing_check.compare(trial.layer, fused(trial), plain(trial))
            note_pass(check, sharding)
        return executables

    wait = begin_compiling(what, with_trials, sharding, True)
    return once_passed

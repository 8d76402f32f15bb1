"""Refusing a trace that would not fit, before any of it is computed."""

import numbers
from typing import Any

from rwkv_jax import devices
from rwkv_jax.display.words import byte_size
from rwkv_jax.errors import UsageError


def check_room(sizes: dict[str, int], working: int, max_bytes: Any) -> None:
    """`sizes` has the bytes of each value that is kept, and `working` those that the pass itself needs."""
    if max_bytes is None:
        # Half, since a value is copied once on its way out.
        limit, source = min(devices.free_bytes(), devices.free_host_bytes()) / 2, "half of the free memory"
    elif isinstance(max_bytes, numbers.Real) and not isinstance(max_bytes, bool) and float(max_bytes) > 0:
        limit, source = float(max_bytes), "`max_bytes`"
    else:
        raise UsageError(f"max_bytes is {max_bytes!r:.40}; it must be a positive number.")
    if (kept := sum(sizes.values())) + working > limit:
        largest = f" (the largest is {max(sizes, key=sizes.__getitem__)!r})" if sizes else ""
        raise UsageError(
            f"This trace would keep {byte_size(kept)}{largest} and work in about {byte_size(working)} more, "
            f"but {source} is {byte_size(limit)}. Ask for fewer names or positions, trace the end of the "
            "text after a state that has read the rest, or raise `max_bytes`."
        )

"""Which share of a job is this process's."""

import re
from typing import Any, NamedTuple

import jax

from rwkv_jax.errors import UsageError

HOSTS = "hosts"
_SHARD = re.compile(r"(\d{1,9})/(\d{1,9})", re.ASCII)


class Share(NamedTuple):
    """`joined` workers run at the same time and can pass messages. Shards know nothing of each other."""

    number: int
    of: int
    joined: bool = False


def _this_host() -> Share:
    # The hosts of a TPU pod know their numbers even with no coordinator.
    return Share(jax.process_index(), jax.process_count(), jax.distributed.is_initialized())


def read_shard(shard: Any) -> Share:
    if isinstance(shard, str) and shard == HOSTS:
        return _this_host()
    found = _SHARD.fullmatch("/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard))
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(f"The shard is {shard!r:.40}; expected I/N, with I from 0 to N - 1, such as 0/4.")
    return Share(int(found[1]), int(found[2]))

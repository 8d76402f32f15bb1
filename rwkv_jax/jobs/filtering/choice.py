"""From a column of scores to a bit for each row. The scores wait on disk, so only those bits are held."""

import dataclasses
import math
import numbers
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float

from rwkv_jax.data.ranges import RowFollower
from rwkv_jax.errors import DataError, UsageError
from rwkv_jax.jobs.filtering.scored import Scored
from rwkv_jax.jobs.record import input_change

_CHUNK = 2**18  # A multiple of 8, so that each chunk's bits fill whole bytes.
_SIGN, _DIGIT = np.uint64(1 << 63), 16


@dataclasses.dataclass(frozen=True)
class Rule:
    """`best` is a share of the rows that have a value from `min` to `max`."""

    by: str = "bits_per_byte"
    best: float | None = None
    min: float | None = None
    max: float | None = None
    highest: bool = False

    def __post_init__(self) -> None:
        for name in ("best", "min", "max"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, numbers.Real) or math.isnan(value)):
                raise UsageError(f"`{name}` is {value!r}; it must be a number.")
            object.__setattr__(self, name, None if value is None else float(value))  # It goes in a record.
        if (self.best, self.min, self.max) == (None, None, None):
            raise UsageError("Say which rows to keep, with --best, --min or --max (best=, min=, max=).")
        if self.best is not None and not 0 < self.best <= 1:
            raise UsageError(f"`best` is {self.best}; it must be a share above 0 and up to 1, such as 0.25.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise UsageError(f"`min` is {self.min}, which is above `max`, {self.max}. No row could be kept.")


def is_highest_best(by: str, highest: bool | None) -> bool:
    return str(by).strip().casefold() == "logprob" if highest is None else bool(highest)


class Run(NamedTuple):
    """The rows of one file that were scored. The first has the bit at `offset`."""

    first: int
    rows: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Choice:
    bits: bytes
    runs: dict[int, Run]
    unscored: int  # Rows that failed, or have no value.
    cutoff: float | None  # The worst value that is kept.

    def mask(self, file: int, row: int, count: int) -> Bool[np.ndarray, " N"]:
        """Whether each of that many rows, from `row` on, is kept."""
        first, rows, offset = self.runs.get(file, Run(0, 0, 0))
        places = np.arange(row - first, row - first + count)
        inside = (places >= 0) & (places < rows)
        bits, mask = places[inside] + offset, np.zeros(count, bool)
        mask[inside] = np.frombuffer(self.bits, np.uint8)[bits >> 3] >> (bits & 7) & 1
        return mask


def choose(scored: Scored, against: Scored | None, rule: Rule, names: list[str]) -> Choice:
    """`names` are the inputs'. Of rows with equal values, the earlier are kept."""
    with tempfile.TemporaryFile() as own, tempfile.TemporaryFile() as others:
        runs = _spool(scored, rule.by, names, own)
        if against is not None:
            changed = input_change(scored.record, against.record)
            their_names = [entry["name"] for entry in against.record["inputs"]]
            if changed or _spool(against, rule.by, their_names + names[len(their_names) :], others) != runs:
                raise DataError(
                    f"{scored} and {against} are of other rows. They differ in {changed or 'the shard'}."
                )
        sign, unscored = -1.0 if rule.highest else 1.0, 0
        low, high = -np.inf if rule.min is None else rule.min, np.inf if rule.max is None else rule.max

        def costs() -> Iterator[Float[np.ndarray, " N"]]:
            """Lower is better, and NaN is never kept."""
            nonlocal unscored
            unscored = 0
            for file in (own, others):
                file.seek(0)
            while len(values := np.frombuffer(own.read(8 * _CHUNK))):
                with np.errstate(invalid="ignore"):
                    values = values if against is None else values - np.frombuffer(others.read(8 * _CHUNK))
                unscored += int(np.isnan(values).sum())
                yield np.where((values >= low) & (values <= high), sign * values + 0.0, np.nan)

        limit, ties = (np.inf, math.inf) if rule.best is None else _limit(costs, rule.best)
        bits, worst = bytearray(), -np.inf
        for cost in costs():
            kept, tied = cost < limit, np.flatnonzero(cost == limit)
            tied = tied[: int(min(ties, len(tied)))]
            kept[tied], ties = True, ties - len(tied)
            bits += np.packbits(kept, bitorder="little").tobytes()
            worst = max(worst, cost[kept].max(initial=-np.inf))
    return Choice(bytes(bits), runs, unscored, sign * float(worst) if any(bits) else None)


def _spool(scored: Scored, by: str, names: list[str], file: BinaryIO) -> dict[int, Run]:
    follower, runs, offset = RowFollower(names), dict[int, Run](), 0
    for table in filter(len, scored.tables("file", "row", "error", by)):
        file.write(scored.numbers(table, by).tobytes())
        rows = table["row"].cast(pa.int64()).to_numpy()
        edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            index, row = follower.position(table["file"][start].as_py(), int(rows[start]), end - start)
            run = runs.get(index, Run(row, 0, offset + start))
            if run.first + run.rows != row:
                raise DataError(f"{scored} has been reordered: row {row} of {names[index]} is out of place.")
            runs[index] = run._replace(rows=run.rows + end - start)
        offset += len(rows)
    return runs


def _limit(costs: Callable[[], Iterator[np.ndarray]], share: float) -> tuple[float, float]:
    """The highest cost among the best `share`, and how many rows of just that cost are among them.

    It is a radix selection: each pass counts one more digit of those costs that match the digits so far.
    """
    prefix, wanted = 0, None
    for shift in range(64 - _DIGIT, -1, -_DIGIT):
        counts = np.zeros(1 << _DIGIT, np.int64)
        for cost in costs():
            # These integers are in the order of the floats.
            raw = cost[~np.isnan(cost)].view(np.uint64)
            digits = np.where(raw & _SIGN, ~raw, raw | _SIGN) >> np.uint64(shift)
            digits = digits[digits >> np.uint64(_DIGIT) == prefix] & np.uint64(len(counts) - 1)
            counts += np.bincount(digits.astype(np.intp), minlength=len(counts))
        if not (wanted := math.floor(share * counts.sum() + 0.5) if wanted is None else wanted):
            return -np.inf, 0
        digit = int(np.searchsorted(counts.cumsum(), wanted))
        prefix, wanted = prefix << _DIGIT | digit, wanted - int(counts[:digit].sum())
    key = np.uint64(prefix)
    return float((key ^ _SIGN if key & _SIGN else ~key).view(np.float64)), wanted or 0

"""The output of a job in ranges: a plan, one Parquet part a range, and a mark once all are there.

No file is appended to or has two writers that disagree. A part is finished if its footer can be read.
"""

import json
from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.scoring.outputs import METADATA_KEY, PART
from rwkv_jax.jobs.scoring.record import START_AGAIN, Record, parse_record, unchanged

FORMAT, VERSION = "rwkv-jax scores in ranges", 1
# Readers of Parquet folders skip names that begin so.
PLAN, COMPLETE, _SINGLE_JOB = "_job.json", "_SUCCESS", "_partial"
_DOUBTED = "_overwriting"


def part_name(number: int, count: int) -> str:
    """Wide enough that names sort as numbers do."""
    return f"part-{number:0{max(5, len(str(count - 1)))}}.parquet"


class Parts:
    def __init__(self, folder: SharedFolder) -> None:
        self.folder = folder

    def owns(self, location: str) -> bool:
        return bool(PART.fullmatch(location.rpartition("/")[2])) and self.folder.holds(location)

    def plan(self) -> Record | None:
        if PLAN not in self.folder.names():
            return None
        with self.folder.open(PLAN) as file:
            return parse_record(file.read(), f"{self.folder}/{PLAN}", FORMAT, VERSION)

    def claim(self, plan: Record, overwrite: bool) -> Record:
        """Make the folder this job's, unless it is already. Returns the plan as it was first written."""
        # Listed first: whoever wrote a part had written the plan before it.
        names = self.folder.names()
        parts, earlier = sorted(filter(PART.fullmatch, names)), self.plan()
        if earlier:
            try:
                return unchanged(earlier, plan, self.folder)
            except JobError:
                if not overwrite:
                    raise
        elif not overwrite and (others := parts or names & {_SINGLE_JOB}):
            raise JobError(
                f"{self.folder}/{min(others)} exists, and is not from a job in ranges that has its {PLAN}. "
                + START_AGAIN
            )
        self.discard(parts)
        self.folder.write(PLAN, json.dumps(plan, indent=1).encode() + b"\n")
        return plan

    def confirm(self, plan: Record) -> Record:
        """Like `claim`, where that has been done."""
        if (earlier := self.plan()) is None:
            raise JobError(
                f"{self.folder} lacks the {PLAN} that this job wrote. "
                "The output must be one folder that every host shares, or a URL."
            )
        return unchanged(earlier, plan, self.folder)

    def record(self, name: str) -> Record | None:
        """A part's record, or None if the part was cut short."""
        with self.folder.open(name) as file:
            try:
                footer = pq.read_metadata(file)
            except pa.ArrowInvalid:
                return None
        place = f"{self.folder}/{name}"
        record = parse_record((footer.metadata or {}).get(METADATA_KEY.encode(), b""), place, FORMAT, VERSION)
        shape = footer.num_rows, footer.schema.to_arrow_schema().names
        if not record or shape != (record["totals"]["rows"], record["columns"]):
            raise JobError(f"{place} is not as this job wrote it. Move it away to score its rows again.")
        return record

    def discard(self, names: Iterable[str]) -> None:
        """Remove these parts, and before them the mark that none is missing."""
        present = self.folder.names()
        for name in filter(present.__contains__, (COMPLETE, *names)):
            self.folder.remove(name)

    def doubt_the_rest(self) -> None:
        """One shard has started again, so the parts that others left may be from inputs that have changed."""
        if any(map(PART.fullmatch, self.folder.names())):
            self.folder.write(_DOUBTED, b"")

    def mark_if_complete(self, count: int, is_current: Callable[[int], bool]) -> None:
        names = self.folder.names()
        if COMPLETE in names or not all(part_name(number, count) in names for number in range(count)):
            return
        if _DOUBTED in names:
            if not all(map(is_current, range(count))):
                return
            self.folder.remove(_DOUBTED)
        self.folder.write(COMPLETE, b"")

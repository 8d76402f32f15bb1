"""Reading version 1 of a job in ranges, which had a Parquet part for each range and a record in each part."""

from collections.abc import Iterator

from rwkv_jax.data.ranges import Range, cut
from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.data.sources import Source
from rwkv_jax.data.strays import COMPLETE, MANIFEST, METADATA_KEY
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.journal import Record, parse_record
from rwkv_jax.jobs.outputs import SCORES, Output, part_name, read_footer
from rwkv_jax.jobs.record import inputs_digest

_FORMAT = "rwkv-jax scores in ranges"


def read_plan(folder: SharedFolder) -> Record | None:
    if plan := parse_record(folder.read(MANIFEST) or b"", f"{folder}/{MANIFEST}", _FORMAT, 1):
        for entry in plan["inputs"]:
            entry["size"] = int(entry.pop("digest").removesuffix(" bytes"))
        del plan["inputs_digest"]
    return plan


def read_parts(folder: SharedFolder, plan: Record) -> Iterator[tuple[str, Range, Record]]:
    """The name, range and record of each part that is whole, and that the plan's model and options made."""
    ranges = cut([Source("", entry["size"], entry["format"], None, "") for entry in plan["inputs"]])
    present, shared = folder.names(), plan.keys() - {"inputs", "model", "tokenizer"}
    for number, slices in enumerate(ranges):
        name = part_name(number, len(ranges))
        if name not in present or (footer := read_footer(folder, name)) is None:
            continue
        record = parse_record((footer.metadata or {}).get(METADATA_KEY.encode(), b""), name, _FORMAT, 1)
        shape = footer.num_rows, footer.schema.to_arrow_schema().names
        if not record or shape != (record["totals"]["rows"], record["columns"]):
            raise JobError(
                f"{folder}/{name} is not as this job wrote it. Move it away to score its rows again."
            )
        # That version could leave the part of a late worker, which ran another model, among the others.
        is_ours = all(
            record[key]["fingerprint"] == plan[key]["fingerprint"] for key in ("model", "tokenizer")
        )
        if is_ours and all(record.get(key) == plan[key] for key in shared):
            yield name, slices, record


def finished_scores(output: Output) -> Record | None:
    """The record of finished scores, in this version or any other."""
    if output.name or not (plan := read_plan(output.root)):
        return output.record(SCORES)
    parts, totals = list(read_parts(output.root, plan)), dict[str, float]()
    if len(parts) < plan["ranges"] or not output.root.exists(COMPLETE):
        return None
    for _, slices, record in parts:
        totals = {name: totals.get(name, 0) + count for name, count in record["totals"].items()}
        for piece, entry in zip(slices, record["inputs"], strict=True):
            if plan["inputs"][piece.file].setdefault("digest", entry["digest"]) != entry["digest"]:
                return None
    return plan | {
        "inputs_digest": inputs_digest(plan["inputs"]),
        "mode": parts[-1][2]["mode"],
        "totals": totals,
    }

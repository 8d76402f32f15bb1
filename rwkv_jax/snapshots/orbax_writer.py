"""Writes named arrays as an orbax checkpoint, from this process alone. Importing it takes seconds."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

# A chunk is the least that can be read. Each has a cost, so small rows share one.
_CHUNK_BYTES = 1 << 16


class _RowHandler(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler makes an array one chunk, and on any host but the first silently writes nothing."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        writes = (_write(info.parent_dir / info.name, x) for x, info in zip(values, infos, strict=True))
        # Every write must end before a failure is reported, since the caller then removes the folder.
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if outcome is not None:
                raise outcome
        return []


async def _write(folder: epath.Path, array: np.ndarray) -> None:
    rows = min(max(_CHUNK_BYTES // array[0].nbytes, 1), len(array))
    stored = await ts.open(
        {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{folder}/"},
            "store_data_equal_to_fill_value": True,
            # Chunks then need no folders of their own, which cost more than small arrays do.
            "metadata": {"chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}}},
            "context": {"file_io_sync": False},
        },
        create=True,
        dtype=ts.dtype(array.dtype.name),
        shape=array.shape,
        chunk_layout=ts.ChunkLayout(
            read_chunk_shape=[rows, *array.shape[1:]],
            write_chunk_shape=[-(-len(array) // rows) * rows, *array.shape[1:]],  # One file an array.
        ),
    )
    await stored.write(array, can_reference_source_data_indefinitely=True)


def write_checkpoint(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Fill a folder that exists. It is neither atomic nor synced: refer to the folder only afterwards."""
    # Orbax replaces the event loop of the thread that calls it.
    with ThreadPoolExecutor(1, "rwkv-jax orbax") as thread:
        thread.submit(_save, folder, dict(arrays)).result()


def _save(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    # A Checkpointer waits at barriers, and advances a counter that must stay equal on every host for the
    # caller's own checkpoints. Its handler does neither. With no primary host, each is its own.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_zarr3=True,
        use_compression=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=None),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((np.ndarray, _RowHandler())),
    )
    with contextlib.closing(handler):
        handler.save(epath.Path(folder), args=ocp.args.PyTreeSave(arrays))

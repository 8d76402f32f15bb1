"""A folder that many machines write whole files to, on a disk or at an fsspec URL. Nothing is locked."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rwkv_jax.errors import JobError, RWKVError


class SharedFolder:
    """A writer that dies may leave a file cut short, except where the store itself prevents that."""

    def __init__(self, location: str | Path) -> None:
        self._name = str(location).rstrip("/")
        with self._explaining():
            # An instance of its own, since a shared one remembers listings.
            self._files, path = (
                (LocalFileSystem(), location.as_posix())
                if isinstance(location, Path)
                else fsspec.url_to_fs(location, skip_instance_cache=True)
            )
        self._path = path.rstrip("/")
        self._is_local = isinstance(self._files, LocalFileSystem)

    def __str__(self) -> str:
        return self._name

    def holds(self, location: str) -> bool:
        """Whether the file at `location` is directly in this folder."""
        folder = location.rpartition("/")[0]
        return (
            Path(folder).resolve() == Path(self._path).resolve() if self._is_local else folder == self._path
        )

    def names(self) -> set[str]:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            self._files.invalidate_cache()
            return {path.rstrip("/").rpartition("/")[2] for path in self._files.ls(self._path, detail=False)}
        return set()

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self._explaining():
            self._files.invalidate_cache()
            with self._files.open(f"{self._path}/{name}", "rb") as file:
                yield file

    def write(self, name: str, data: bytes) -> None:
        target = f"{self._path}/{name}"
        with self._explaining():
            if self._is_local:
                return _write_locally(Path(target), data)
            try:
                self._files.pipe_file(target, data)
            except FileNotFoundError:
                # Some stores have real folders. Making one with no parent would make a bucket.
                parent = self._path.rpartition("/")[0]
                if not (parent and self._files.exists(parent)):
                    raise
                self._files.makedirs(self._path, exist_ok=True)
                self._files.pipe_file(target, data)

    def remove(self, name: str) -> None:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(f"{self._path}/{name}")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Each fsspec driver has exceptions of its own, so the net is wide."""
        try:
            yield
        except (RWKVError, MemoryError):
            raise
        except Exception as error:
            raise JobError(
                f"Cannot use the output {self}: {error}. "
                "Earlier work is intact: once that is put right, run the same command again."
            ) from error


def _write_locally(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        _write_durably(draft, data)
        try:
            draft.replace(target)
        except OSError:  # It may be a mounted bucket.
            _write_durably(target, data)
    finally:
        draft.unlink(missing_ok=True)


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())

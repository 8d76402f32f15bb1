"""A folder that many machines write whole files to, on a disk or at an fsspec URL. Nothing is locked."""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from rwkv_jax.data.durable import replace_durably
from rwkv_jax.data.urls import explained, without_secrets
from rwkv_jax.errors import JobError, RWKVError

# How a mounted bucket says that it cannot rename.
_NO_RENAMING = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)


class Missing(JobError):
    """A file is not there, perhaps because another worker has moved it."""


class SharedFolder:
    """Names are relative to the folder, with `/` between their parts. Any failure is a JobError."""

    def __init__(self, location: str | Path) -> None:
        self._location = str(location).rstrip("/")
        with self._explaining():
            # An instance of its own, since a shared one remembers listings.
            self._files, path = (
                (LocalFileSystem(), location.as_posix())
                if isinstance(location, Path)
                else fsspec.url_to_fs(location, skip_instance_cache=True)
            )
        self._path = path.rstrip("/")
        self.local = Path(path).resolve() if isinstance(self._files, LocalFileSystem) else None

    def __str__(self) -> str:
        return without_secrets(self._location)

    def name_of(self, location: str) -> str | None:
        """The name here of the file at `location`, if it is inside this folder."""
        if self.local is None:
            return location.removeprefix(f"{self._path}/") if location.startswith(f"{self._path}/") else None
        path = Path(location).resolve()
        return path.relative_to(self.local).as_posix() if path.is_relative_to(self.local) else None

    def names(self, inside: str = "") -> set[str]:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            paths = self._files.ls(f"{self._path}/{inside}", detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths}
        return set()

    def exists(self, name: str) -> bool:
        with self._explaining():
            return self._files.exists(f"{self._path}/{name}")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self._explaining(), self._files.open(f"{self._path}/{name}", "rb") as file:
            yield file

    def read(self, name: str) -> bytes | None:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            return self._files.cat_file(f"{self._path}/{name}")
        return None

    def measure(self, name: str) -> tuple[int, str]:
        """The file's size, and the xxh3_128 of its bytes."""
        hasher = xxhash.xxh3_128()
        with self.open(name) as file:
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
            return file.tell(), hasher.hexdigest()

    def write(self, name: str, *data: bytes) -> None:
        with self.writing(name) as file:
            file.writelines(data)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """The file appears whole when the block ends, unless the store is a mounted bucket."""
        target = f"{self._path}/{name}"
        with self._explaining():
            if parent := self.local and Path(target).parent:
                parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as scratch:
                with (draft := Path(scratch, "draft")).open("wb") as file:
                    yield file
                _rename(draft, Path(target)) if parent else self._upload(draft, target)

    def move(self, name: str, new: str) -> None:
        """It fails if `name` is gone. A store need not be able to rename."""
        source, target = f"{self._path}/{name}", f"{self._path}/{new}"
        with self._explaining():
            if self.local:
                return _rename(Path(source), Path(target))
            try:
                self._files.cp_file(source, target)
            except NotImplementedError:
                with self.open(name) as old, self.writing(new) as file:
                    shutil.copyfileobj(old, file)
            self._files.rm_file(source)

    def remove(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""
        path = f"{self._path}/{name}"
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            if not self.local:
                self._files.rm(path, recursive=True)
            elif Path(path).is_dir() and not Path(path).is_symlink():
                shutil.rmtree(path, ignore_errors=True)  # Another worker may be in it.
            else:
                Path(path).unlink()

    def _upload(self, draft: Path, target: str) -> None:
        try:
            self._files.put_file(str(draft), target)
        except FileNotFoundError:
            # Some stores have real folders. Making one with no parent would make a bucket.
            parent = self._path.rpartition("/")[0]
            if not (parent and self._files.exists(parent)):
                raise
            self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(draft), target)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Each fsspec driver has exceptions of its own, so the net is wide."""
        try:
            if hasattr(self, "_files"):
                self._files.invalidate_cache()
            yield
        except (RWKVError, MemoryError):
            raise
        except Exception as error:
            raise (Missing if isinstance(error, FileNotFoundError) else JobError)(
                f"Cannot use the output {self}: {explained(error, self._location)}. "
                "Earlier work is intact: once that is put right, run the same command again."
            ) from (error if str(self) == self._location else None)


def _rename(source: Path, target: Path) -> None:
    try:
        replace_durably(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAMING:
            raise
        shutil.move(source, target, shutil.copyfile)

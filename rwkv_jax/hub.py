"""Finds the file that a user names: on disk, in a folder, or on the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from rwkv_jax.errors import RWKVError

_REFERENCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^@]+))?(?:@(.+))?", re.ASCII)
_FILE_SUFFIXES = (".pth", ".pt", ".safetensors", ".st", ".bin", ".gguf", ".txt", ".json", ".model")


@dataclass(frozen=True)
class Wanted:
    """A kind of file to look for."""

    noun: str
    error: type[RWKVError]
    # Groups of globs, best first. The first group that matches anything must match one file.
    patterns: tuple[tuple[str, ...], ...]
    # The short names that the caller resolves itself, offered when a bare name is unknown.
    names: tuple[str, ...]
    # Given a downloaded file, the others of its folder to download too, where the repo has them.
    companions: Callable[[Path], Iterable[str]] | None = None

    def choose(self, files: Iterable[str], place: str, advice: str) -> str:
        files = sorted(file for file in files if not Path(file).name.startswith("."))
        for group in self.patterns:
            found = [file for file in files if any(fnmatchcase(file, glob) for glob in group)]
            if len(found) == 1:
                return found[0]
            if found:
                raise self.error(f"{place} holds several {self.noun}s. {advice}:\n  " + "\n  ".join(found))
        globs = ", ".join(glob for group in self.patterns for glob in group)
        raise self.error(f"{place} holds no {self.noun} ({globs}). {advice}.")


@dataclass(frozen=True)
class Reference:
    repo: str
    filename: str | None = None
    revision: str | None = None


def parse_reference(text: str) -> Reference | None:
    """Split `owner/repo[:filename][@revision]`. Gives None for what reads as a local path instead."""
    match = _REFERENCE.fullmatch(text)
    if not match:
        return None
    if text == match[1] and (text.endswith(_FILE_SUFFIXES) or Path(text).parent.is_dir()):
        return None
    return Reference(*match.groups())


def find_file(source: str | os.PathLike[str], wanted: Wanted) -> Path:
    """Resolve a file, a folder or a hub reference. An existing path wins; a path object is never remote."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise wanted.error(f"Expected one {wanted.noun}'s name, path or hub repo, but got {source!r}.")
    try:
        path = Path(source).expanduser()
        if path.is_dir():
            files = (file.name for file in path.iterdir() if file.is_file())
            return path / wanted.choose(files, f"The folder {path}", "Name one file")
        if path.exists():
            return path
    except (OSError, RuntimeError) as error:
        raise wanted.error(f"Cannot read {source} ({error}). Check the path and its permissions.") from error
    if isinstance(source, str) and (reference := parse_reference(source)):
        return _fetch(reference, wanted)
    if len(path.parts) == 1 and path.suffix not in _FILE_SUFFIXES:
        raise wanted.error(
            f"No {wanted.noun} is called {str(path)!r}. Give a path, a hub owner/repo[:filename][@revision], "
            f"or one of: {', '.join(wanted.names)}."
        )
    raise wanted.error(
        f"The {wanted.noun} {path} does not exist. Check the path; for the hub, write owner/repo:filename."
    )


def _fetch(reference: Reference, wanted: Wanted) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        advice = f"Name one as {reference.repo}:filename"
        filename = reference.filename or wanted.choose(_list_files(reference), reference.repo, advice)
        path = Path(hf_hub_download(reference.repo, filename, revision=reference.revision))
        name = PurePosixPath(filename)
        # The cache names the folder for its commit, which keeps the files together if the branch moves.
        commit = path.parents[len(name.parts) - 1].name
        for other in wanted.companions(path) if wanted.companions else ():
            _fetch_if_present(reference.repo, str(name.parent / other), commit)
        return path
    except RWKVError:
        raise
    except Exception as error:  # The client lets through the errors of whichever transport it uses.
        raise wanted.error(_explain(error, reference)) from error


def _fetch_if_present(repo: str, filename: str, commit: str) -> None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    # The cache also remembers which files a commit lacks.
    if try_to_load_from_cache(repo, filename, revision=commit) is None and not constants.HF_HUB_OFFLINE:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(repo, filename, revision=commit)


def _list_files(reference: Reference) -> list[str]:
    from huggingface_hub import HfApi, constants

    try:
        # `list_repo_files` would retry for over 20 seconds on a machine with no network.
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = HfApi().model_info(reference.repo, revision=reference.revision, timeout=timeout)
        return [file.rfilename for file in info.siblings or []]
    except Exception:
        # Downloads fall back on the cache by themselves, but listings do not.
        if cached := _cached_files(reference):
            return cached
        raise


def _cached_files(reference: Reference) -> list[str]:
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return []
    return [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for repo in repos
        if (repo.repo_type, repo.repo_id) == ("model", reference.repo)
        for revision in repo.revisions
        if (reference.revision or "main") in {revision.commit_hash, *revision.refs}
        for file in revision.files
    ]


def _explain(error: Exception, reference: Reference) -> str:
    from huggingface_hub import errors

    repo = reference.repo
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`."
        case errors.RepositoryNotFoundError():
            return f"{repo} is neither a path nor a repo on the hub. If it is private, run `hf auth login`."
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {reference.revision!r}. Name a branch, a tag or a commit."
        case errors.RemoteEntryNotFoundError():
            return f"{repo} has no file {reference.filename!r}. Name the repo alone to see what it holds."
        case errors.HFValidationError():
            return f"{repo} is neither a path nor a valid repo name: {error}"
    return (
        f"Cannot download from {repo}, and the cache has no copy ({error}). "
        "Check the connection, HF_HUB_OFFLINE and the free disk space, or name a local file."
    )

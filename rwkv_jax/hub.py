"""Finds the file that a user names: on disk, in a folder, or on the Hugging Face hub."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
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

    def matches(self, file: str) -> bool:
        return any(fnmatchcase(file, glob) for group in self.patterns for glob in group)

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


def find_released(source: str, commits: Mapping[str, Iterable[str]], wanted: Wanted) -> Path:
    """Fetch a `repo:filename` whose content never changes, so that a copy from any commit will do.

    Its repo's `commits` are tried first. They outlast its deletion from `main`, unless history is squashed.
    """
    repo, _, filename = source.partition(":")
    if copy := _downloaded(Reference(repo, filename), wanted):
        return copy
    alone = replace(wanted, companions=None)
    for commit in commits.get(repo, ()):
        with contextlib.suppress(RWKVError):
            return _fetch(Reference(repo, filename, commit), alone)
    return _fetch(Reference(repo, filename), alone)


def repo_of(path: Path) -> str | None:
    """The repo of a file in the hub's cache."""
    folders = (folder.name for folder in path.parents if folder.name.startswith("models--"))
    return next((name.removeprefix("models--").replace("--", "/") for name in folders), None)


def _fetch(reference: Reference, wanted: Wanted) -> Path:
    from huggingface_hub import constants

    try:
        return _download(reference, wanted)
    except RWKVError:
        raise
    except Exception as error:  # The client lets through the errors of whichever transport it uses.
        # The client's own use of the cache follows the branch, which may have moved on or lost the file.
        if (copy := _downloaded(reference, wanted)) is None:
            raise wanted.error(_explain(error, reference)) from error
        if not constants.HF_HUB_OFFLINE:
            warnings.warn(
                f"{reference.repo} cannot supply {copy.name} now. Using the downloaded copy.", stacklevel=1
            )
        return copy


def _download(reference: Reference, wanted: Wanted) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    repo, revision = reference.repo, reference.revision
    if (filename := reference.filename) is None:
        filename = wanted.choose(_listing(repo, revision), repo, _advice(repo))
    is_new = _downloaded(Reference(repo, filename, revision), wanted) is None
    path, name = Path(hf_hub_download(repo, filename, revision=revision)), PurePosixPath(filename)
    # The cache names the folder for its commit, which keeps the files together if the branch moves.
    commit = path.parents[len(name.parts) - 1].name
    for other in (str(name.parent / x) for x in (wanted.companions(path) if wanted.companions else ())):
        # The cache also remembers which files a commit lacks.
        if try_to_load_from_cache(repo, other, revision=commit) is None and not constants.HF_HUB_OFFLINE:
            try:
                hf_hub_download(repo, other, revision=commit)
            except errors.RemoteEntryNotFoundError:
                continue
            except Exception as error:
                # A mirror may answer with a bare 404, which the client takes for a failure to connect.
                if (
                    isinstance(cause := error.__cause__, errors.HfHubHTTPError)
                    and cause.response.status_code == 404
                ):
                    continue
                is_needed = is_new  # With the hub out of reach, an earlier download still opens.
                with contextlib.suppress(Exception):
                    if not (is_needed := other in _listing(repo, commit)):
                        continue
                if is_needed:  # Without its vocabulary or its settings, a model would give other results.
                    if is_new and path.is_symlink():
                        path.unlink()  # It must not pass for a whole download later. Its bytes stay cached.
                    raise wanted.error(f"Cannot fetch {other} from {repo} ({error}). Try again.") from error
                warnings.warn(f"{repo} cannot be reached. Using what is downloaded.", stacklevel=1)
                break
    return path


def _listing(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi, constants

    # `list_repo_files` would retry for over 20 seconds on a machine with no network.
    info = HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return [file.rfilename for file in info.siblings or []]


def _downloaded(reference: Reference, wanted: Wanted) -> Path | None:
    """The cache's copy at the revision named. With none named, that of `main`, or else the newest."""
    from huggingface_hub import constants, file_download

    cache = Path(constants.HF_HUB_CACHE)
    try:
        # `scan_cache_dir` would drop a whole repo whose branch points to a commit with no file here.
        folder = cache / file_download.repo_folder_name(repo_id=reference.repo, repo_type="model")
        branch = folder / "refs" / (reference.revision or "main")
        commit = branch.read_text(encoding="utf-8") if branch.is_file() else reference.revision
        snapshots = sorted(folder.glob("snapshots/*"), key=lambda x: (x.name != commit, -x.stat().st_mtime))
    except (OSError, ValueError):
        return None
    for snapshot in (x for x in snapshots if reference.revision is None or x.name == commit):
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
        if reference.filename in files:
            return snapshot / reference.filename
        if reference.filename is None and any(map(wanted.matches, files)):
            return snapshot / wanted.choose(files, reference.repo, _advice(reference.repo))
    return None


def _advice(repo: str) -> str:
    return f"Name one as {repo}:filename"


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

"""Errors that a user can cause. Each says what was found, what was expected and what to do."""


class RWKVError(Exception):
    """The base of every error that this library raises on purpose."""


class UsageError(RWKVError, ValueError):
    """An argument or option that cannot be used."""


class CheckpointError(RWKVError):
    """A model that cannot be found, read or written."""


class TokenizerError(RWKVError):
    """A tokenizer that cannot be found or read, or text that it cannot encode."""


class DataError(RWKVError):
    """An input that cannot be read as a whole, as opposed to one bad row."""


class SnapshotError(RWKVError):
    """A snapshot or store that cannot be read, written, or used with this model."""


class JobError(RWKVError):
    """A job that cannot start, resume or write its output."""


class TrainingError(RWKVError):
    """A run that ran out of memory, or whose numbers stopped being finite."""


def how_to_install(extra: str) -> str:
    """The end of a message about a missing package. rwkv-jax is installed from its source, not by name."""
    return f"the `{extra}` extra. In a clone of rwkv-jax, run: pip install '.[{extra}]'"

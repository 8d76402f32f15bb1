"""What to say when an optional package is missing."""

import contextlib
from collections.abc import Iterator

from rwkv_jax.errors import RWKVError, how_to_install


class MissingExtra(RWKVError, ImportError):
    """As an ImportError, it also suits programs that try an import and do without."""


@contextlib.contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs {how_to_install(extra)} ({error})") from error

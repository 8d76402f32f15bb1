"""The ids that clients give to states, dumps and pipelines. They are keys, and never paths."""

from typing import Annotated

from pydantic import Field

Name = Annotated[str, Field(min_length=1, max_length=256)]
Key = tuple[str, str]


def keys(kind: str, *names: str | None) -> list[Key]:
    """For taking turns: things of different kinds may share a name."""
    return [(kind, name) for name in names if name is not None]

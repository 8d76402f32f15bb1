"""The fields to read, and how their names are matched with a file's."""

from collections.abc import Sequence
from dataclasses import dataclass

from rwkv_jax.errors import DataError


@dataclass(frozen=True)
class Fields:
    """Names of the fields to read. Each must exist; `id=None` takes the field "id" if there is one."""

    text: str = "text"
    id: str | None = None
    context: str | None = None
    keep: tuple[str, ...] = ()

    @property
    def required(self) -> list[str]:
        return [name for name in (self.text, self.id, self.context, *self.keep) if name is not None]

    def locate(self, names: Sequence[str]) -> list[int | None]:
        """Where the text, the id, the context and each kept field are. ValueError if that is ambiguous."""
        places = []
        for wanted in (self.text, "id" if self.id is None else self.id, self.context, *self.keep):
            found = [] if wanted is None else matches(wanted, names)
            if len(found) > 1:
                raise ValueError(
                    f"the field {wanted!r} could be {' or '.join(repr(names[i]) for i in found)}"
                )
            places.append(found[0] if found else None)
        return places

    def absent(self, names: Sequence[str]) -> list[str]:
        return [wanted for wanted in self.required if not matches(wanted, names)]

    def require(self, names: Sequence[str], file: str) -> list[int | None]:
        """Like `locate`, but a field that is absent or ambiguous is a DataError."""
        if absent := self.absent(names):
            raise DataError(
                f"{file} has no field {absent[0]!r}. Name one of the fields found: {listed(names)}."
            )
        try:
            return self.locate(names)
        except ValueError as error:
            raise DataError(f"In {file}, {error}. Give its exact name, or rename the others.") from None


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:50]) + (", ..." if len(names) > 50 else "") or "none"


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Positions of the exact name, or failing that, of those that differ in case or outer spaces."""
    folded = wanted.strip().casefold()
    alike = [i for i, name in enumerate(names) if name.strip().casefold() == folded]
    return [i for i in alike if names[i] == wanted] or alike

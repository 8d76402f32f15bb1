"""The text of docs/api.md, from the docstrings."""

import re
import textwrap

from tests.interface.definitions import public_definitions

INTRODUCTION = """\
# API reference

Every public function and class, from the docstrings, by `python -m tests.interface`. Anything else may
change. Axes are B for the batch, T time, D width, H heads, N a head's size and V the vocabulary.
`rwkv-jax COMMAND --help` describes the commands, and [Serving](serving.md) the routes.
"""


def reference():
    parts = [INTRODUCTION.strip()]
    for module, definitions in public_definitions().items():
        parts.append(f"## `{module}`" if module else "## What calls return")
        parts.append(_wrapped(", ".join(f"`{definition.name}`" for definition in definitions)))
        for definition in definitions:
            parts += [f"### `{definition.name}`", *_entry(definition)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(definition):
    if definition.parameters is not None:
        yield _code(definition)
    yield definition.doc
    members = definition.members or []
    if plain := [member for member in members if member.parameters is None and not member.doc]:
        yield _wrapped("Attributes: " + ", ".join(f"`{_typed(member)}`" for member in plain) + ".")
    for member in members:
        if member.doc or (member not in plain and not member.name.startswith("_")):
            yield from (f"#### `{definition.name}.{member.name}`", _code(member), member.doc)


def _typed(definition):
    joint = ": " if definition.parameters is None else " -> "
    return f"{definition}{joint}{definition.result}" if definition.result else str(definition)


def _code(definition):
    return f"```py\n{_wrapped(_typed(definition), '    ')}\n```"


def _wrapped(text, indent=""):
    """Lines break only after commas, and not inside a type."""
    glued = re.sub(r"(?<!,) | (?=[^[]*\])", "\0", text)
    lines = textwrap.fill(
        glued, 110, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return lines.replace("\0", " ")

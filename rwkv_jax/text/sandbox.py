"""Runs a Jinja template that came with a model, within limits on its time and size."""

import datetime
import functools
import json
import re
import time
from collections.abc import Sized
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MOST_SECONDS, MOST_CHARACTERS, _MOST_BITS = 10, 2**27, 2**16
# No template can spell these names.
_DEADLINE, _CHECK = "@deadline", "@check"


def render(source: str, **variables: Any) -> str:
    pieces, size = [], 0
    for piece in _compiled(source).generate(variables | {_DEADLINE: time.thread_time() + MOST_SECONDS}):
        pieces.append(piece)
        _check_size(size := size + len(piece))
    return "".join(pieces)


def _fail(message: str) -> NoReturn:
    raise ValueError(message)


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        _fail(f"it makes more than {MOST_CHARACTERS:,} characters or items")


def _checked(context: Context, value: Any) -> Any:
    if time.thread_time() > context[_DEADLINE]:
        _fail(f"it takes more than {MOST_SECONDS} s")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own keeps a template from Python's objects, but lets it run and grow for ever."""

    intercepted_binops = frozenset(("+", "*", "**"))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return _checked(context, super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) + right.bit_length() > _MOST_BITS:
                _fail(f"it makes a number of more than {_MOST_BITS:,} bits")
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _check_size(len(repeated) * times)
        return _checked(context, super().call_binop(context, operator, left, right))


class _Checking(NodeTransformer):
    """Adds a check where the sandbox has no hook: in each turn of a loop, and after each `~` and filter."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self._check(nodes.Const(None))))
        return self._check(node) if isinstance(node, nodes.Concat | nodes.Filter) else node

    def _check(self, value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, _CHECK, [], [], None, None)


@functools.lru_cache(8)
def _compiled(source: str) -> Template:
    """With the settings and helpers that Transformers gives a template."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.filters[_CHECK] = pass_context(_checked)
    sandbox.globals["raise_exception"] = _fail
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # This tag only marks what training learns from.
    source = re.sub(r"(\{%-?\s*)generation(?=\s*-?%\})", r"\1if true", source)
    tree = _Checking().visit(sandbox.parse(re.sub(r"(\{%-?\s*)endgeneration", r"\1endif", source)))
    return sandbox.from_string(tree.set_lineno(1).set_environment(sandbox))

"""The public functions and classes, read from their source, since some import only with an extra."""

import ast
import dataclasses
import importlib
import re
from pathlib import Path

import rwkv_jax as rj

# Calls return these, so their members are public though their names are not.
RESULTS = {
    "Comparison": "snapshots.comparison",
    "Lens": "tasks.inspect.lens",
    "Listed": "snapshots.store",
    "Stream": "tasks.generate.streams",
    "Summary": "jobs.scoring.summary",
    "Template": "text.chat",
    "Tokenizer": "text.tokenizer",
    "Trained": "training.run",
}
# Only the library calls these.
INTERNAL = {"Summary.plus", "Tokenizer.count_bytes", "Tokenizer.serialize"}
INTERNAL |= {f"Template.{name}" for name in ("bound", "calls", "compose", "encode", "end_ids", "history")}
INTERNAL |= {"Template.lead", "Template.next_turn", "Template.saved", "Template.thinking"}
OPERATORS = {"__init__", "__call__", "__contains__", "__iter__", "__len__", "__next__"}
OPERATORS |= {"__getitem__", "__setitem__", "__delitem__"}


@dataclasses.dataclass
class Definition:
    """`parameters` is None for what is not called, and `result` is then its type."""

    name: str
    parameters: str | None = None
    result: str = ""
    doc: str = ""
    members: list["Definition"] | None = None  # A class's.

    def __str__(self):
        return self.name if self.parameters is None else f"{self.name}({self.parameters})"


def public_definitions():
    """By the module that a user imports them from, which for `RESULTS` is None."""
    found = {name: list(_imported(name)) for name in ("rwkv_jax", "rwkv_jax.blocks", "rwkv_jax.ops")}
    found[None] = [_define(f"rwkv_jax.{module}", name) for name, module in RESULTS.items()]
    found["rwkv_jax.integrations.rwkv"] = list(_imported("rwkv_jax.integrations.rwkv"))
    for module in ("rwkv_jax.integrations.nnx", "rwkv_jax.integrations.harness"):
        names = ast.literal_eval(_top_level(module)["__all__"].value)
        found[module] = [_define(module, name) for name in names]
    return found


def _imported(name):
    module = importlib.import_module(name)
    for member in sorted(set(module.__all__) - {"blocks", "ops"}):
        yield _define(getattr(module, member).__module__, member)


def _top_level(module):
    path = Path(rj.__file__).parent.joinpath(*module.split(".")[1:])
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return {_name(node): node for node in ast.parse(path.read_text(encoding="utf-8")).body}


def _name(node):
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return getattr(node, "name", "_")


def _define(module, name):
    nodes = _top_level(module)
    return _class(nodes[name], nodes) if isinstance(nodes[name], ast.ClassDef) else _function(nodes[name])


def _function(node):
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    is_property = any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)
    parameters = None if is_property else re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    return Definition(node.name, parameters, _type(node.returns), ast.get_docstring(node) or "")


def _class(node, neighbours):
    bases = [neighbours.get(ast.unparse(base)) for base in node.bases]
    body = [item for owner in (*bases, node) if owner for item in owner.body]
    members, fields = {}, []
    for item in body:
        name = _name(item)
        if (name.startswith("_") and name not in OPERATORS) or f"{node.name}.{name}" in INTERNAL:
            continue
        if isinstance(item, ast.AnnAssign):
            members[name] = Definition(name, result=_type(item.annotation))
            fields.append(f"{name}={ast.unparse(item.value)}" if item.value else name)
        elif isinstance(item, ast.FunctionDef):
            members[name] = _function(item)
            for target in ast.walk(item) if name == "__init__" else ():
                is_set = isinstance(getattr(target, "ctx", None), ast.Store)
                if is_set and (own := re.fullmatch(r"self\.([a-zA-Z]\w*)", ast.unparse(target))):
                    members.setdefault(own[1], Definition(own[1]))
    parameters = members.pop("__init__").parameters if "__init__" in members else None
    if node.name in ("Config", "PIPELINE_ARGS"):  # The dataclasses that users make themselves.
        is_by_name = any("kw_only=True" in ast.unparse(decorator) for decorator in node.decorator_list)
        parameters = ", ".join(["*"] * is_by_name + fields)
    if node.name in RESULTS:
        parameters = None
    return Definition(node.name, parameters, "", ast.get_docstring(node) or "", list(members.values()))


def _type(annotation):
    text = annotation.value if isinstance(getattr(annotation, "value", 0), str) else ast.unparse(annotation)
    return "" if text.startswith("_") else text

"""All that users' programs can depend on by name, a line each: the text of interface.txt."""

import typing
from unittest import mock

import pydantic
import typer

import rwkv_jax as rj
from rwkv_jax import cli
from rwkv_jax.serving import app
from rwkv_jax.serving.axum.commands import COMMANDS
from rwkv_jax.serving.config import ServeConfig, read_config
from rwkv_jax.serving.service import Service
from rwkv_jax.training.settings import Settings
from tests.interface.definitions import public_definitions

HEADER = (
    "# The public interface, as `python -m tests.interface` writes it.",
    "# Once released, a line may only gain optional arguments, and none may go.",
)


def listing():
    sections = (
        HEADER,
        _python(),
        _command("rwkv-jax", typer.main.get_command(cli.app)),
        _routes(),
        (line for name, command in COMMANDS.items() for line in _frames(name, command)),
        _fields("serve config:", ServeConfig),
        _fields("train config:", Settings),
    )
    return "\n".join("".join(f"{line}\n" for line in section) for section in sections)


def _python():
    for module, definitions in public_definitions().items():
        for definition in definitions:
            prefix = f"{module}." if module else ""
            yield f"{prefix}{definition}"
            yield from (f"{prefix}{definition.name}.{member}" for member in definition.members or ())


def _command(name, command):
    yield name
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    options = [one for one in command.params if one.param_type_name == "option"]
    for one in (*arguments, *sorted(options, key=lambda option: option.opts)):
        flags = one.name.upper() if one in arguments else " ".join(one.opts + one.secondary_opts)
        notes = [
            "..." if one.multiple or one.nargs == -1 else "",
            "(required)" if one.required else "" if one.default is None else f"= {one.default!r}",
            f"${one.envvar}" if one.envvar else "",
        ]
        yield " ".join(filter(None, (name, flags, *notes)))
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _command(f"{name} {word}", inner)


def _routes():
    with mock.patch.object(app, "Guard") as guard:  # It is handed the application.
        app.make_app(Service(rj.load("demo"), read_config(None, model={"max_batch_count": 1})))
    application = guard.call_args.args[0]
    document = application.openapi()
    for path in sorted({route.path for route in application.routes if hasattr(route, "path")}):
        if not path.startswith("/v1") and path not in document["paths"]:
            yield f"GET {path}"
    for path, methods in sorted(document["paths"].items()):
        for method, operation in sorted(methods.items()):
            yield (route := f"{method.upper()} {path}")
            for body in operation.get("requestBody", {}).get("content", {}).values():
                name = body["schema"].get("anyOf", [body["schema"]])[0]["$ref"].rpartition("/")[2]
                yield from _properties(route, document["components"]["schemas"][name])


def _frames(name, command):
    yield f"/ws {name}"
    yield from _properties(f"/ws {name}", command.data.json_schema())


def _properties(prefix, schema):
    for name in sorted(schema.get("properties", ())):
        yield f"{prefix} {name}" + (" (required)" if name in schema.get("required", ()) else "")


def _fields(prefix, table, path=""):
    for name, field in sorted(table.model_fields.items()):
        kind = field.annotation
        if (
            typing.get_origin(kind) is None
            and isinstance(kind, type)
            and issubclass(kind, pydantic.BaseModel)
        ):
            yield from _fields(prefix, kind, f"{path}{name}.")
        else:
            yield f"{prefix} {path}{name}" + (" (required)" if field.is_required() else "")

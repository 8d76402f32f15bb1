"""Reasons not to serve a request. Any other `RWKVError` is a bad request."""

import logging
from typing import Any

from pydantic import ValidationError

from rwkv_jax.errors import RWKVError
from rwkv_jax.memory import lack_of_memory
from rwkv_jax.model.capacity import CacheOverflowError

log = logging.getLogger("rwkv_jax.serving")


class Refusal(RWKVError):
    status, code = 400, "invalid_request"


class BadKey(Refusal):
    status, code = 401, "invalid_api_key"


class Forbidden(Refusal):
    status, code = 403, "origin_not_allowed"


class Missing(Refusal):
    status, code = 404, "not_found"


class Taken(Refusal):
    status, code = 409, "already_exists"


class TooLarge(Refusal):
    status, code = 413, "too_large"


class Overflowed(Refusal):
    status, code = 400, "context_length_exceeded"

    def __init__(self) -> None:
        super().__init__(
            "The text has outgrown this model's key/value cache. Ask for less, or serve with a larger "
            "--cache-size or with --cache-overflow halve."
        )


class NotFinite(Refusal):
    status, code = 422, "not_finite"

    def __init__(self) -> None:
        super().__init__("The model's result is not finite for this text or state.")


class Busy(Refusal):
    status, code = 429, "busy"


class Full(Refusal):
    status, code = 429, "full"


class Broken(Refusal):
    status, code = 500, "server_error"

    def __init__(self) -> None:
        super().__init__("The server failed. Its log has the cause.")


class NoMemory(Refusal):
    status, code = 503, "out_of_memory"


class NotStored(Refusal):
    status, code = 507, "not_stored"


class Stopping(Refusal):
    status, code = 503, "stopping"

    def __init__(self) -> None:
        super().__init__("The server is stopping.")


def as_refusal(error: BaseException) -> Refusal:
    """What to tell the client. The details of an unexpected error go only to the log."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ValidationError):
        return Refusal(explain(error.errors()))
    if isinstance(error, CacheOverflowError):
        return Overflowed()
    if isinstance(error, RWKVError):
        return Refusal(str(error))
    log.error("A request failed.", exc_info=error)
    explained = lack_of_memory(error, "serving")
    return NoMemory(str(explained)) if explained else Broken()


def explain(problems: Any) -> str:
    """One sentence from pydantic's list. Of a union's failures, the deepest is nearest to what was meant."""
    problem = max(problems, key=lambda problem: (len(problem["loc"]), problem["type"] == "too_long"))
    place = ".".join(str(part) for part in problem["loc"] if not _is_type_name(part))
    found = problem.get("input")
    shown = f"; found {found!r:.40}" if isinstance(found, str | int | float) else ""
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"`{place:.200}`: {message}{shown}." if place else f"{message}{shown}."


def _is_type_name(part: Any) -> bool:
    return isinstance(part, str) and ("[" in part or part in ("str", "int", "bool", "constrained-str"))

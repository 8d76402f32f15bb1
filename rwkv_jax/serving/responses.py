"""JSON, errors and event streams, as OpenAI's clients expect them."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from rwkv_jax.serving.pacing import with_rests
from rwkv_jax.serving.refusals import Refusal, as_refusal

# ASCII, since an error may quote a lone surrogate, which UTF-8 cannot hold.
_dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_PIECE = 2**13  # Characters.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: Problem


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _dumps(content).encode()


class LargeJson(JSONResponse):
    """To make off the event loop, since it rests as it writes."""

    def render(self, content: Any) -> bytes:
        return b"".join(piece.encode() for piece in with_rests(_pieces(content)))


def _pieces(value: Any) -> Iterator[str]:
    """JSON in short pieces. A list's items are taken to be about as long as its first."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_dumps(str(key))}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and value:
        yield "["
        size = 0
        for piece in _pieces(value[0]):
            size += len(piece)
            yield piece
        step = _PIECE // size
        for index in range(1, len(value), step or 1):
            yield ","
            yield from [_dumps(value[index : index + step])[1:-1]] if step else _pieces(value[index])
        yield "]"
    else:
        yield _dumps(value)


def error_body(refusal: Refusal, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(refusal.status, "server_error" if refusal.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": param, "code": refusal.code}}


def error_response(refusal: Refusal, param: str | None = None) -> Response:
    return Json(error_body(refusal, param), refusal.status, _HEADERS.get(refusal.status))


class EventStream(Response):
    """The status waits for the first chunk, so that an early refusal is an ordinary error response."""

    def __init__(self, chunks: AsyncGenerator[Any, None]) -> None:
        super().__init__()
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(chunk: Any) -> None:
            data = json.dumps(chunk, separators=(",", ":"))
            name = f"event: {chunk['type']}\n" if "type" in chunk else ""
            body = f"{name}data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with contextlib.aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await emit(first)
            try:
                async for chunk in chunks:
                    await emit(chunk)
                    await asyncio.sleep(0)  # A backlog would otherwise hide a client's leaving.
            except Exception as error:
                await emit(error_body(as_refusal(error)))
        # Named events say for themselves which is the last.
        await send({"type": "http.response.body", "body": b"" if "type" in first else b"data: [DONE]\n\n"})

"""One connection: a JSON request in each text frame, and one reply to each, in any order."""

import asyncio
import contextlib
import json
import math
import time
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from rwkv_jax.serving.axum.commands import COMMANDS, Commands
from rwkv_jax.serving.axum.messages import Request
from rwkv_jax.serving.config import MB, ServerTable
from rwkv_jax.serving.refusals import Busy, Refusal, TooLarge, as_refusal


async def converse(socket: WebSocket, commands: Commands, limits: ServerTable) -> None:
    unanswered: dict[asyncio.Task[None], bool] = {}  # With whether it uses the device.

    async def send(text: str) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # The client has left.
            await socket.send_text(text)

    async def answer(request: Request) -> None:
        began = time.monotonic()
        try:
            result = await commands.run(request.command, request.data)
            reply = _success(request.echo_id, result, began)
        except Exception as error:
            reply = _failure(request.echo_id, error)
        await send(reply)

    await socket.accept()
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            found = None
            try:
                found = _parse(message.get("text"), limits)
                request = Request.model_validate(found)
                if len(unanswered) >= limits.max_queue:
                    raise Busy(f"This connection has {limits.max_queue} unanswered requests, the limit.")
            except Exception as error:
                echo_id = found.get("echo_id") if found else None
                await send(_failure(echo_id if isinstance(echo_id, str) else None, error))
                continue
            task = asyncio.create_task(answer(request))
            unanswered[task] = request.command in COMMANDS and COMMANDS[request.command].uses_device
            task.add_done_callback(unanswered.pop)
    finally:
        for task, uses_device in unanswered.items():
            if uses_device:
                task.cancel()
        await asyncio.gather(*unanswered, return_exceptions=True)


def _parse(text: str | None, limits: ServerTable) -> dict[str, Any]:
    if text is None:
        raise Refusal("Found a binary frame. Send each request as JSON in a text frame.")
    if len(text.encode()) > limits.max_body_mb * MB:
        raise TooLarge(f"The frame is larger than the limit of {limits.max_body_mb:g} MB.")
    try:
        found = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The frame is not JSON: {error}.") from None
    if not isinstance(found, dict):
        raise Refusal("A request is a JSON object with `echo_id`, `command` and `data`.")
    return found


def _finite(written: str) -> float:
    if not math.isfinite(number := float(written)):
        raise ValueError(f"{written:.40} is not a finite number")
    return number


def _success(echo_id: str, result: Any, began: float) -> str:
    duration = round((time.monotonic() - began) * 1000)
    return json.dumps({"echo_id": echo_id, "status": "success", "result": result, "duration_ms": duration})


def _failure(echo_id: str | None, error: Exception) -> str:
    return json.dumps({"echo_id": echo_id, "status": "error", "error": str(as_refusal(error))})

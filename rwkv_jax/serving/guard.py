"""What every request passes first: its origin, its key and its size. It also notices a client that leaves."""

import asyncio
import contextlib
import ipaddress
import re
import secrets
import shlex
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rwkv_jax.serving.config import MB, ServerTable
from rwkv_jax.serving.refusals import BadKey, Forbidden, Refusal, TooLarge
from rwkv_jax.serving.responses import error_response


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerTable, open_paths: Collection[str]) -> None:
        self._app, self._settings, self._open_paths = app, settings, open_paths
        self._hosts = {_host_name(origin) for origin in settings.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, body = HTTPConnection(scope), None
        try:
            self._check_origin(connection)
            self._check_key(connection)
            if scope["type"] == "http":
                body = await self._read_body(connection, receive)
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif body is not None:
            await self._while_connected(scope, body, receive, send)

    def _check_origin(self, connection: HTTPConnection) -> None:
        settings = self._settings
        if "*" in settings.allowed_origins:
            return
        host, origin = (connection.headers.get(name, "").lower() for name in ("host", "origin"))
        if origin and origin not in (f"http://{host}", f"https://{host}", *settings.allowed_origins):
            raise Forbidden(f"Pages from {origin:.100} may not use this server. {_how_to_allow(origin)}.")
        # A hostile page can point its own name at this machine, and so pass for the same origin.
        name = _host_name(f"//{host}")
        is_local = not host or is_loopback(name) or _is_address(name) or name in self._hosts
        if not is_local and settings.api_key is None and (origin or is_loopback(settings.host)):
            advice = _how_to_allow(f"http://{host}")
            raise Forbidden(f"This server is not known as {host:.100}. {advice}, or with --api-key.")

    def _check_key(self, connection: HTTPConnection) -> None:
        if (key := self._settings.api_key) is None or connection.scope["path"] in self._open_paths:
            return
        scheme, _, given = connection.headers.get("authorization", "").partition(" ")
        offers = [given.strip().encode("latin-1")] if scheme.lower() == "bearer" else []
        if connection.scope["type"] == "websocket":  # A browser cannot give one a header.
            offers.append(connection.query_params.get("api_key", "").encode(errors="replace"))
        if not any(secrets.compare_digest(offer, key.encode()) for offer in offers):
            raise BadKey("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    async def _read_body(self, connection: HTTPConnection, receive: Receive) -> bytes | None:
        """None if the client left."""
        body, limit = bytearray(), self._settings.max_body_mb
        declared = int(connection.headers.get("content-length", 0))
        while max(declared, len(body)) <= limit * MB:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit * MB:
                return bytes(body)
        raise TooLarge(f"The body is larger than the limit of {limit:g} MB.")

    async def _while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancelling the handler is what frees the slots of a client that has left."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, messages.get, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            handler.cancel()
            await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


def _how_to_allow(origin: str) -> str:
    """A page in a file or a sandbox has the origin "null", which only "*" allows."""
    is_plain = re.fullmatch(r"[a-z][\w+.-]{0,30}://[\w.:\[\]-]{1,260}", origin) and _host_name(origin) != "?"
    return f"Serve with --allow-origin {shlex.quote(origin if is_plain else '*')}"


def _host_name(url: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(url).hostname or "?"
    return "?"


def _is_address(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name).version)
    return False

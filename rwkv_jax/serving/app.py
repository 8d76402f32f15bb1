"""The web application: both protocols, the page and the server's own routes, behind the guard."""

import time
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rwkv_jax.errors import RWKVError
from rwkv_jax.memory import lack_of_memory
from rwkv_jax.serving.axum.commands import Commands
from rwkv_jax.serving.axum.connection import converse
from rwkv_jax.serving.guard import Guard
from rwkv_jax.serving.metrics import Metrics
from rwkv_jax.serving.openai.routes import routes, tokenizer_routes
from rwkv_jax.serving.refusals import Broken, Refusal, Stopping, as_refusal, explain
from rwkv_jax.serving.responses import Json, error_response
from rwkv_jax.serving.service import Service
from rwkv_jax.version import __version__

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
# Even if some text did become markup, it could run nothing and send nothing.
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def make_app(service: Service) -> ASGIApp:
    # FastAPI's own pages of documentation load from a CDN, so our page shows the OpenAPI document.
    app = FastAPI(title="rwkv-jax", version=__version__, docs_url=None, redoc_url=None)
    commands, metrics, settings = Commands(service), Metrics(service), service.limits
    app.include_router(routes(service))
    app.include_router(tokenizer_routes(service))
    for path, (name, kind) in _PAGE.items():
        content = resources.files(__package__).joinpath("page", name).read_bytes()
        app.add_route(path, Response(content, headers=_PAGE_HEADERS, media_type=kind), ["GET"])  # type: ignore[arg-type]
    for error in (RWKVError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error, _refuse)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while the engine runs. `warm` says that all is compiled. It needs no key."""
        report = {"status": "ok", "warm": service.warm}
        return Json(report) if service.dispatcher.alive else error_response(Stopping())

    @app.get("/metrics")
    async def show_metrics() -> Response:
        """The server's figures, in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return RedirectResponse("./#api")

    @app.websocket("/ws")
    async def websocket(socket: WebSocket) -> None:
        await converse(socket, commands, settings)

    guarded: ASGIApp = _measured(Guard(app, settings, {"/health", "/docs", *_PAGE}), metrics)
    if settings.allowed_origins:
        return CORSMiddleware(guarded, settings.allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return guarded


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems: list[Any] = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
        if problems[0]["type"] == "json_invalid":
            return error_response(Refusal(f"The body is not JSON: {problems[0]['ctx']['error']}."))
        if not problems[0]["loc"]:
            return error_response(Refusal("The body must be a JSON object, sent as application/json."))
        problems = [problem for problem in problems if problem["loc"][0] == problems[0]["loc"][0]]
        return error_response(Refusal(explain(problems)), problems[0]["loc"][0])
    if isinstance(error, HTTPException):
        refusal = Refusal(f"{error.detail}: {request.method} {request.url.path:.200}")
        refusal.status = error.status_code
        return error_response(refusal)
    # Starlette raises an unexpected error again once this is sent, and so it is logged.
    is_known = isinstance(error, RWKVError) or lack_of_memory(error, "serving")
    return error_response(as_refusal(error) if is_known else Broken())


def _measured(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def measured(scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()

        async def watched(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's name and not the path, so that clients cannot add labels.
                route = getattr(scope.get("endpoint"), "__name__", "other")
                metrics.observe(route, message["status"], time.monotonic() - began)
            await send(message)

        await app(scope, receive, watched)

    return measured

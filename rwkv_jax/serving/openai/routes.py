"""The routes under /v1, and the tokenizer's. Their docstrings are the OpenAPI document's."""

import contextlib
from typing import Any

from fastapi import APIRouter
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.responses import Response

from rwkv_jax.serving.openai import completions, conversations, measures, named, schemas, tokens
from rwkv_jax.serving.refusals import Missing
from rwkv_jax.serving.responses import Error, EventStream, Json, LargeJson
from rwkv_jax.serving.service import Service, off_loop


class _AnyName(PathConvertor):
    regex = "(?s:.*)"  # `path` stops at a line break.


register_url_convertor("rwkv_name", _AnyName())


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", responses={"4XX": {"model": Error}})
    card = {"id": service.name, "object": "model", "created": service.started, "owned_by": "rwkv-jax"}

    async def generated(body: schemas.Completion | schemas.Chat) -> Response:
        chunks = completions.reply(service, body)
        if body.stream:
            return EventStream(chunks)
        async with contextlib.aclosing(chunks):
            return await _json(await anext(chunks))

    @router.post("/completions")
    async def complete(body: schemas.Completion) -> Response:
        """Continue one prompt or many, each text or token ids. With `stream`, as server-sent events."""
        return await generated(body)

    @router.post("/chat/completions")
    async def chat(body: schemas.Chat) -> Response:
        """Reply to a conversation. After a `state`, send only the messages that it has not read."""
        return await generated(body)

    @router.post("/responses")
    async def respond(body: schemas.Respond) -> Response:
        """Reply to an input. After a `previous_response_id`, only what is new is read."""
        events = conversations.respond(service, body)
        if body.stream:
            return EventStream(events)
        async with contextlib.aclosing(events):
            async for event in events:
                last = event
        return await _json(last["response"])

    @router.get("/responses/{id}")
    async def get_response(id: str) -> Response:
        """A stored response's output and usage."""
        return await _json(await conversations.retrieve(service, id))

    @router.delete("/responses/{id}")
    async def delete_response(id: str) -> Response:
        """Forget a response and its state. Those that followed it stay."""
        return Json(await conversations.delete(service, id))

    @router.post("/embeddings")
    async def embed(body: schemas.Embeddings) -> Response:
        """A vector for each text, from the hidden states of one layer."""
        return await _json(await measures.embeddings(service, body))

    @router.post("/score")
    async def score(body: schemas.Score) -> Response:
        """Each text's log-probability, perplexity and bits a byte, and the score of each token."""
        return await _json(await measures.score(service, body))

    @router.get("/models")
    async def list_models() -> Response:
        """A list with the one model that is served."""
        return Json({"object": "list", "data": [card]})

    @router.get("/models/{id:path}")
    async def get_model(id: str) -> Response:
        """The model, by its name."""
        if id != service.name:
            raise Missing(f"There is no model {id!r:.100}; this server has {service.name!r}.")
        return Json(card)

    @router.post("/states")
    async def create_state(body: schemas.NewState) -> Response:
        """Read a text or a conversation into a new named state."""
        return Json(await named.create(service, body))

    @router.get("/states")
    async def list_states() -> Response:
        """Each state's `id`, `n_tokens` and `ends_with`, the last of its text."""
        data = [named.describe(*item) for item in service.states.listing().items()]
        return Json({"object": "list", "data": data})

    @router.post("/states/{id:rwkv_name}/fork")
    async def fork_state(id: str, body: schemas.Fork | None = None) -> Response:
        """Copy a state under a new id."""
        return Json(await named.fork(service, id, body.id if body else None))

    @router.delete("/states/{id:rwkv_name}")
    async def delete_state(id: str) -> Response:
        """Forget a state. Its forks stay."""
        return Json(await named.delete(service, id))

    @router.delete("/states")
    async def delete_named(id: str, undoable: bool = False) -> Response:
        """The same by `?id=`, for ids such as `..`. The last few that are `undoable` can be brought back."""
        return Json(await named.delete(service, id, undoable))

    @router.post("/states/undelete")
    async def undelete_state(body: schemas.Undelete) -> Response:
        """Bring back a state that was deleted as `undoable` since the server started."""
        return Json(await named.undelete(service, body.id))

    return router


def tokenizer_routes(service: Service) -> APIRouter:
    router = APIRouter(responses={"4XX": {"model": Error}})

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """The tokenizer's name and size, and the names of its start and end tokens."""
        return Json(await off_loop(tokens.info, service))

    @router.post("/tokenize")
    async def tokenize(body: schemas.Tokenize) -> Response:
        """A text's ids. The name of the start or end token, by itself, gives that token."""
        return await _json(await off_loop(tokens.tokenize, service, body))

    @router.post("/detokenize")
    async def detokenize(body: schemas.Detokenize) -> Response:
        """The text of some ids."""
        return await _json(await off_loop(tokens.detokenize, service, body))

    return router


async def _json(content: Any) -> Response:
    return await off_loop(LargeJson, content)

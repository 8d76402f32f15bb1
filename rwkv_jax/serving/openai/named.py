"""Named states over HTTP. They are the same states that the WebSocket has."""

import uuid
from typing import Any

from rwkv_jax.serving.jobs import Snapshotting
from rwkv_jax.serving.names import keys
from rwkv_jax.serving.openai.schemas import NewState
from rwkv_jax.serving.openai.texts import prompts_of
from rwkv_jax.serving.refusals import Refusal
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.serving.states import Known
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.generate.chat import Chat, ChatOptions
from rwkv_jax.tasks.prompts import Prompt


def describe(name: str, state: Snapshot | Known) -> dict[str, Any]:
    ending = (state.tail if isinstance(state, Known) else state._tail).decode(errors="ignore")
    return {"id": name, "object": "state", "n_tokens": state.n_tokens, "ends_with": ending}


async def create(service: Service, body: NewState) -> dict[str, Any]:
    if body.text is not None and body.messages is not None:
        raise Refusal("Give `text` or `messages`, not both.")
    service.dispatcher.check_room()
    name = body.id or _new_name()
    async with service.locks.hold(keys("state", name, body.state)):
        service.states.check_room(name, replace=False)
        prompts, metadata = await off_loop(_prompts, service, body, await service.find(body.state))
        ((snapshot,),) = await service.results([Snapshotting(service.reader, prompts, 1)])
        snapshot.metadata.update(metadata)
        await off_loop(service.states.put, name, snapshot)
    return describe(name, snapshot)


async def fork(service: Service, source: str, name: str | None) -> dict[str, Any]:
    name = name or _new_name()
    async with service.locks.hold(keys("state", source, name)):
        snapshot = await off_loop(service.states.get, source)
        await off_loop(service.states.put, name, snapshot)
    return describe(name, snapshot)


async def delete(service: Service, name: str, undoable: bool = False) -> dict[str, Any]:
    async with service.locks.hold(keys("state", name)):
        await off_loop(service.states.delete, name, undoable=undoable)
    return {"id": name, "object": "state", "deleted": True}


async def undelete(service: Service, name: str) -> dict[str, Any]:
    async with service.locks.hold(keys("state", name)):
        return describe(name, await off_loop(service.states.undelete, name))


def _prompts(service: Service, body: NewState, after: Snapshot | None) -> tuple[list[Prompt], dict[str, Any]]:
    """The one prompt, and the metadata of the state after it."""
    if body.messages is None:
        metadata = after.metadata if after and not body.text else {}
        return prompts_of(service, [body.text or ""], after, body.start_token), metadata
    chat = Chat(service.reader, ChatOptions(service.template(body.template), body.tools), service.grammar)
    text, following = chat.history([message.plain() for message in body.messages], after)
    service.check_size([text])
    ids = chat.encode(text, after, body.start_token)
    if following:
        # Its tokens are those of the unbroken chat, even where one spans the end of the last turn.
        ids, spare = service.tokenizer.encode(text + following), len(following.encode())
        while ids and (spare := spare - len(service.tokenizer.token_bytes(ids[-1]))) >= 0:
            ids.pop()
    return prompts_of(service, [ids or ""], after, body.start_token), chat.metadata


def _new_name() -> str:
    return f"state-{uuid.uuid4().hex[:16]}"

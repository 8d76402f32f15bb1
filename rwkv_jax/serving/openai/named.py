"""Named states over HTTP. They are the same states that the WebSocket has."""

import uuid
from typing import Any

from rwkv_jax.serving.jobs import Snapshotting
from rwkv_jax.serving.names import keys
from rwkv_jax.serving.openai.schemas import NewState
from rwkv_jax.serving.openai.texts import prompts_of
from rwkv_jax.serving.refusals import Refusal
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.prompts import Prompt


def describe(name: str, snapshot: Snapshot) -> dict[str, Any]:
    ending = snapshot._tail.decode(errors="ignore")
    return {"id": name, "object": "state", "n_tokens": snapshot.n_tokens, "ends_with": ending}


async def create(service: Service, body: NewState) -> dict[str, Any]:
    if body.text is not None and body.messages is not None:
        raise Refusal("Give `text` or `messages`, not both.")
    service.dispatcher.check_room()
    name = body.id or _new_name()
    async with service.locks.hold(keys("state", name, body.state)):
        service.states.check_room(name, replace=False)
        prompts = await off_loop(_prompts, service, body, await service.find(body.state))
        ((snapshot,),) = await service.results([Snapshotting(service.reader, prompts, 1)])
        await off_loop(service.states.put, name, snapshot)
    return describe(name, snapshot)


async def fork(service: Service, source: str, name: str | None) -> dict[str, Any]:
    name = name or _new_name()
    async with service.locks.hold(keys("state", source, name)):
        snapshot = await off_loop(service.states.get, source)
        await off_loop(service.states.put, name, snapshot)
    return describe(name, snapshot)


async def delete(service: Service, name: str) -> dict[str, Any]:
    async with service.locks.hold(keys("state", name)):
        await off_loop(service.states.delete, name)
    return {"id": name, "object": "state", "deleted": True}


def _prompts(service: Service, body: NewState, after: Snapshot | None) -> list[Prompt]:
    text = body.text or ""
    if body.messages is not None:
        template, messages = service.template(body.template), [m.plain() for m in body.messages]
        text = template.render(messages, after._tail if after else b"")
        # The next request brings its own turn, so the invitation to reply is left off.
        text = text.removesuffix("\n\n" + template.render([{"role": "assistant", "content": ""}]))
    return prompts_of(service, [text], after, body.start_token)


def _new_name() -> str:
    return f"state-{uuid.uuid4().hex[:16]}"

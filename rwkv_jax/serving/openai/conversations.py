"""`/v1/responses`. A response's id names the state after it, so the next turn reads only what is new."""

import dataclasses
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from rwkv_jax.serving.jobs import Done, Progress, own_tokens
from rwkv_jax.serving.openai.completions import Plan
from rwkv_jax.serving.openai.schemas import Chat, Item, Respond
from rwkv_jax.serving.refusals import Missing, Refusal, as_refusal
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.generate.chat import digest

Event = dict[str, Any]

# Keys of a response's snapshot's metadata.
_RESPONSE, _INSTRUCTIONS = "rwkv_jax.response", "rwkv_jax.instructions"
# These are given back but not kept, since a client can make them far larger than a state.
_ECHOED = {"instructions", "tools", "metadata", "tool_choice"}


async def respond(service: Service, body: Respond) -> AsyncGenerator[Event, None]:
    """The events of a stream. The last holds the whole response."""
    service.dispatcher.check_room()
    if body.previous_response_id and body.state:
        raise Refusal("Give `previous_response_id` or `state`, not both.")
    if body.previous_response_id:
        after = await _find(service, body.previous_response_id)
    else:
        async with service.locks.hold([("state", body.state)] if body.state else []):
            after = await service.find(body.state)  # type: ignore[assignment]
    plan = await off_loop(lambda: Plan(service, _as_chat(body, after), after, keep_state=body.store))
    writer = _Writer(service, body)
    with service.running(plan.jobs) as events:
        for name in ("created", "in_progress"):
            yield writer.event(name, response=dict(writer.response))
        try:
            async for _, event in events:
                if not isinstance(event, Done):
                    for each in writer.add(event):
                        yield each
            ending = list(writer.end(event.result, own_tokens(plan.prompts), after.n_tokens if after else 0))
            if body.store:
                await off_loop(_store, service, body, writer.response, event.result.snapshot)
        except Exception as error:
            if not body.stream:
                raise
            refusal = as_refusal(error)
            problem = {"code": refusal.code, "message": str(refusal)}
            ending = [
                writer.event("failed", response=writer.response | {"status": "failed", "error": problem})
            ]
    for each in ending:
        yield each


async def retrieve(service: Service, name: str) -> dict[str, Any]:
    return {"tools": [], "tool_choice": "auto"} | (await _find(service, name)).metadata[_RESPONSE]


async def delete(service: Service, name: str) -> dict[str, Any]:
    await _find(service, name)
    await off_loop(service.responses.delete, name)
    return {"id": name, "object": "response", "deleted": True}


async def _find(service: Service, name: str) -> Snapshot:
    try:
        return await off_loop(service.responses.get, name)
    except Missing:
        raise Missing(
            f"There is no response {name!r:.80}. Only the {service.responses.limit:,} that were used last "
            "are kept, and none made with `store` false. Send the whole conversation as `input`."
        ) from None


def _store(service: Service, body: Respond, response: dict[str, Any], snapshot: Snapshot) -> None:
    kept = {key: value for key, value in response.items() if key not in _ECHOED}
    metadata = snapshot.metadata | {_RESPONSE: kept, _INSTRUCTIONS: digest(body.instructions)}
    service.responses.put(response["id"], dataclasses.replace(snapshot, metadata=metadata))


def _as_chat(body: Respond, after: Snapshot | None) -> Chat:
    messages: list[dict[str, Any]] = []
    if body.instructions and not (after and after.metadata.get(_INSTRUCTIONS) == digest(body.instructions)):
        messages.append({"role": "system", "content": body.instructions})
    for item in [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "message":
            messages.append({"role": item.role, "content": item.content})
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
    shared = (body.model_fields_set & Chat.model_fields.keys()) - {"stream", "state"}
    options = {name: getattr(body, name) for name in shared}
    form = body.text.format
    options["response_format"] = form and {
        "type": form.get("type"),
        "json_schema": form if "schema" in form else None,
    }
    options |= {"max_completion_tokens": body.max_output_tokens, "reasoning_effort": body.reasoning.effort}
    return Chat.model_validate(options | {"messages": messages})


class _Writer:
    """It builds a response, and gives the events that describe each step."""

    def __init__(self, service: Service, body: Respond) -> None:
        self._count, self._output, self._pieces = 0, list[dict[str, Any]](), list[str]()
        self._open: dict[str, Any] | None = None
        self._thought_tokens = 0
        echoed = _ECHOED | {"previous_response_id", "parallel_tool_calls", "temperature", "top_p", "store"}
        self.response: dict[str, Any] = {
            name: getattr(body, name) for name in sorted(echoed | {"max_output_tokens"})
        } | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def event(self, name: str, /, **fields: Any) -> Event:
        self._count += 1
        return {"type": f"response.{name}", "sequence_number": self._count - 1, **fields}

    def add(self, progress: Progress) -> Iterator[Event]:
        self._thought_tokens = progress.thought_tokens
        for kind, text in (("reasoning", progress.thought), ("message", progress.text)):
            if text:
                if self._open is None or self._open["type"] != kind:
                    yield from self._close("completed")
                    yield from self._begin(kind)
                self._pieces.append(text)
                yield self._about_text("delta", delta=text)

    def end(self, result: Any, read: int, known: int) -> Iterator[Event]:
        """`known` is the tokens that earlier turns had read."""
        status = "incomplete" if result.finish_reason == "length" else "completed"
        if not result.tool_calls and not result.text and status == "completed":
            yield from self._close(status)
            yield from self._begin("message")
        yield from self._close(status)
        for call in result.tool_calls:
            item = {"id": f"fc_{uuid.uuid4().hex}", "type": "function_call", "call_id": call["id"]}
            item |= call["function"] | {"status": "completed"}
            index, name, arguments = len(self._output), item["name"], item["arguments"]
            place = {"output_index": index, "item_id": item["id"]}
            empty = item | {"arguments": "", "status": "in_progress"}
            yield self.event("output_item.added", output_index=index, item=empty)
            yield self.event("function_call_arguments.delta", delta=arguments, **place)
            yield self.event("function_call_arguments.done", name=name, arguments=arguments, **place)
            yield self._done(item)
        made = len(result.tokens)
        usage = {
            "input_tokens": known + read,
            "input_tokens_details": {"cached_tokens": known, "cache_write_tokens": 0},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self._thought_tokens},
            "total_tokens": known + read + made,
        }
        reason = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response |= {
            "status": status,
            "output": self._output,
            "usage": usage,
            "incomplete_details": reason,
        }
        yield self.event(status, response=self.response)

    def _begin(self, kind: str) -> Iterator[Event]:
        own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        name = f"{'msg' if kind == 'message' else 'rs'}_{uuid.uuid4().hex}"
        self._open, self._pieces = (
            {"id": name, "type": kind, "status": "in_progress", "content": [], **own},
            [],
        )
        yield self.event("output_item.added", output_index=len(self._output), item=self._open)
        yield self.event("content_part.added", part=self._part(), **self._place())

    def _close(self, status: str) -> Iterator[Event]:
        if self._open is not None:
            part = self._part()
            yield self._about_text("done", text=part["text"])
            yield self.event("content_part.done", part=part, **self._place())
            yield self._done(self._open | {"status": status, "content": [part]})
            self._open = None

    def _done(self, item: dict[str, Any]) -> Event:
        self._output.append(item)
        return self.event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _about_text(self, step: str, **fields: Any) -> Event:
        if self._is_thought:
            return self.event(f"reasoning_text.{step}", **fields, **self._place())
        return self.event(f"output_text.{step}", logprobs=[], **fields, **self._place())

    def _part(self) -> dict[str, Any]:
        own = {"type": "reasoning_text"} if self._is_thought else {"type": "output_text", "annotations": []}
        return {**own, "text": "".join(self._pieces)}

    def _place(self) -> dict[str, Any]:
        assert self._open is not None
        return {"item_id": self._open["id"], "output_index": len(self._output), "content_index": 0}

    @property
    def _is_thought(self) -> bool:
        return self._open is not None and self._open["type"] == "reasoning"

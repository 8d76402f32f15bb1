"""The chat template that comes in a model's folder, run in Jinja's sandbox."""

import contextlib
import dataclasses
import functools
import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from rwkv_jax.errors import UsageError
from rwkv_jax.text.calls import FENCED, CallFormat, described, in_plain_turns
from rwkv_jax.text.chat import Template, lead_after, without_overlap
from rwkv_jax.text.messages import Message, Tool, begun_reply
from rwkv_jax.text.tokenizer import Tokenizer

# Texts that no message holds. One marks a place in a rendering, and one breaks a special token's spelling.
_MARK, _BREAK = (f"\ufdd0{secrets.token_hex(8)}\ufdd1" for _ in range(2))
_ASKED = {"role": "user", "content": "Hello"}
_ANSWERED = [_ASKED, {"role": "assistant", "content": _MARK}]
_PROBE = re.compile(r'\{\s*"name":\s*"probe",\s*"arguments":\s*\{\s*"x":\s*1\s*\}\s*\}')


@dataclasses.dataclass(frozen=True)
class JinjaTemplate(Template):
    """`like` names the built-in template that is nearest. What a reply looks like is found by rendering."""

    source: str = dataclasses.field(default="", repr=False)
    bos_token: str = ""
    eos_token: str = ""
    like: str = "world"
    think: bool | None = None
    tokenizer: Tokenizer | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def from_saved(cls, saved: str) -> "JinjaTemplate":
        try:
            fields = json.loads(saved)
            return cls("own", (), **{name: str(fields[name]) for name in _SAVED})  # type: ignore[arg-type]
        except (ValueError, KeyError) as error:
            raise UsageError(f"The saved chat template is damaged ({error!r}). Name another.") from None

    @property
    def saved(self) -> str:
        return json.dumps({name: getattr(self, name) for name in _SAVED})

    def bound(self, tokenizer: Tokenizer | None) -> "JinjaTemplate":
        return dataclasses.replace(self, tokenizer=tokenizer)

    @functools.lru_cache(8)  # noqa: B019 (Each twin finds out what a reply looks like only once.)
    def _thinking(self, think: bool, tokenizer: Tokenizer | None) -> "JinjaTemplate":
        return dataclasses.replace(self, think=think)

    def thinking(self, think: bool | None) -> "JinjaTemplate":
        return self if think is None else self._thinking(think, self.tokenizer)

    def render(self, messages: Any, tail: bytes = b"", tools: Any = None) -> str:
        return super().render(messages, tail, tools).replace(_BREAK, "")

    def compose(self, messages: list[dict[str, Any]], tail: bytes, tools: Sequence[Tool]) -> str:
        if not (begun := begun_reply(messages)) or not begun.strip():
            return self._after(messages[: -1 if begun is not None else None], tail, tools)
        prompt = self._after(messages[:-1], tail, tools).removesuffix("<think")
        return prompt + lead_after(prompt) + self._guarded(begun)

    def history(self, messages: list[dict[str, Any]], tail: bytes, tools: Sequence[Tool]) -> tuple[str, str]:
        # A state stops where a reply would: before the token that ends the turn.
        marked = [*messages, {"role": "user", "content": _MARK}]
        text = self._after(marked, tail, tools).rpartition(_MARK)[0]
        return text.removesuffix(self._between), ""

    def encode(self, text: str) -> str | list[int]:
        if self.tokenizer is None:
            return text.replace(_BREAK, "")
        ids = []
        for index, part in enumerate(self._spelled.split(text)):
            ids += [self._specials[part]] if index % 2 else self.tokenizer.encode(part.replace(_BREAK, ""))
        return ids

    @property
    def end_ids(self) -> tuple[int, ...]:
        found = self._spelled.match(self._between.lstrip())
        return (self._specials[found[0]],) if found else ()

    @property
    def next_turn(self) -> str:
        return "" if self.end_ids else self._between.rstrip(" ")

    @functools.cached_property
    def calls(self) -> CallFormat:
        """Its own, if it writes a call as JSON after some plain text. Otherwise it gets G1's turns."""
        with contextlib.suppress(UsageError, ValueError):
            asked, reply = self._probe(1).split(_MARK)
            before, after = _PROBE.split(reply)
            invitation = self._probe(0).partition(_MARK)[2].partition("<think")[0].rstrip()
            lead = before.removeprefix(invitation).rpartition("</think>")[2].lstrip()
            opener, closer = lead.rstrip(), self._spelled.split(after)[0].partition("\n\n")[0].rstrip()
            if "probe" in asked and opener and not self._spelled.search(opener):
                between = self._between_calls or ""
                if self._spelled.search(between):
                    between = ""
                # It stops short of the user's label if it can, since a tool's turn comes next.
                endings = self.next_turn.removesuffix(self.next_turn.lstrip()), self.next_turn
                ending = next((end for end in endings if end and not between.startswith(closer + end)), "")
                return CallFormat(opener, lead[len(opener) :], closer, between, ending)
        return FENCED

    @functools.cached_property
    def _between_calls(self) -> str | None:
        """What it writes between two calls of one reply, if it shows both."""
        with contextlib.suppress(UsageError, ValueError):
            _, between, _ = _PROBE.split(self._probe(2))
            return between
        return None

    def _probe(self, count: int) -> str:
        """A conversation whose reply has `count` calls. With none, it ends before the reply."""
        function = {"name": "probe", "arguments": {"x": 1}}
        tool = {"name": "probe", "description": "Probes.", "parameters": {"type": "object", "properties": {}}}
        calls = [{"id": f"call0000{n + 1}", "type": "function", "function": function} for n in range(count)]
        turns: list[Message] = [{"role": "user", "content": _MARK}]
        turns += [{"role": "assistant", "content": "", "tool_calls": calls}] if calls else []
        turns += [{"role": "tool", "content": "1", "tool_call_id": c["id"], "name": "probe"} for c in calls]
        return self._run(turns, [tool])

    def _after(self, messages: list[dict[str, Any]], tail: bytes, tools: Sequence[Tool]) -> str:
        """The prompt for a reply. With a `tail`, it goes on from the last word of an earlier reply."""
        turns, tools = self._guarded(messages), self._guarded(list(tools))
        is_about_tools = tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        if is_about_tools and self.calls is FENCED:
            turns, tools = _with_one_system(in_plain_turns(turns, tools)), []
        elif any(len(m.get("tool_calls", ())) > 1 for m in messages) and self._between_calls is None:
            raise UsageError(
                "The model's chat template shows only one call of a message. Give each call a message."
            )
        if not tail:
            return self._run(turns, tools)
        if tools or (turns and turns[0]["role"] == "system"):  # Templates show these only at the start.
            text = self._run(_ANSWERED, invite=False).partition(_MARK)[2] + self._run(turns, tools)
        else:
            text = self._run([*_ANSWERED, *turns]).partition(_MARK)[2]
        return without_overlap(text, self.next_turn, tail)

    @functools.cached_property
    def _between(self) -> str:
        """What comes between a reply and the user's next words."""
        parts = self._run([*_ANSWERED, {"role": "user", "content": _MARK}]).split(_MARK)
        if len(parts) != 3:
            raise UsageError(f"The model's chat template does not show each message once. {_ADVICE}")
        return parts[1]

    @functools.cached_property
    def _specials(self) -> dict[str, int]:
        if (tokenizer := self.tokenizer) is None:
            return {}
        named = {self.eos_token: tokenizer.end_ids[0], self.bos_token: tokenizer.start_id}
        # fla's folders name a blank line as the end token, and that is ordinary text.
        return {name: id_ for name, id_ in named.items() if name.strip()} | tokenizer._special_tokens()

    @functools.cached_property
    def _spelled(self) -> re.Pattern[str]:
        names = sorted(self._specials, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def _guarded(self, value: Any) -> Any:
        """A copy in which no text spells a special token, so that a message cannot pass for several turns."""
        if isinstance(value, str):
            return self._spelled.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        return list(map(self._guarded, value)) if isinstance(value, list | tuple) else value

    def _run(self, messages: Sequence[Message], tools: Sequence[Tool] = (), invite: bool = True) -> str:
        variables = {} if self.think is None else dict.fromkeys(("enable_thinking", "thinking"), self.think)
        from rwkv_jax.text import sandbox

        try:
            return sandbox.render(
                self.source,
                messages=messages,
                tools=[{"type": "function", "function": described(tool)} for tool in tools] or None,
                add_generation_prompt=invite,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                **variables,
            )
        except Exception as error:  # A template may raise anything.
            raise UsageError(f"The model's chat template failed: {error!s:.300}. {_ADVICE}") from None


_SAVED = ("source", "bos_token", "eos_token", "like")
_ADVICE = "To use a built-in one, name it as `template`."


def _with_one_system(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if [turn["role"] for turn in turns[:2]] != ["system"] * 2:
        return turns
    return [{"role": "system", "content": f"{turns[0]['content']}\n{turns[1]['content']}"}, *turns[2:]]

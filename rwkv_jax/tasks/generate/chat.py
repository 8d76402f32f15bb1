"""From conversations to prompts, and to the rules of their replies."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rwkv_jax.engine.sampler import Settings
from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import is_iterable
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.generate.call import Call
from rwkv_jax.tasks.generate.results import Generation
from rwkv_jax.tasks.generate.settings import row_settings
from rwkv_jax.tasks.prompts import Reader
from rwkv_jax.text.calls import call_grammar
from rwkv_jax.text.chat import Template, lead_after
from rwkv_jax.text.grammar import Grammar, compile_grammar
from rwkv_jax.text.messages import Tool, as_json, begun_reply, callable_tools, checked_messages, checked_tools
from rwkv_jax.text.reply import THOUGHT_END, THOUGHT_START, ReplyRules, ReplyStream

# In a snapshot's metadata, a digest of the tools that it has been told of.
TOOLS_KEY = "rwkv_jax.tools"


class ChatOptions(NamedTuple):
    """`LanguageModel.chat`'s own options."""

    template: Template
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    think: bool | None = None
    thinking_budget: int | None = None


def digest(value: Any) -> str:
    return hashlib.sha256(as_json(value).encode(errors="surrogatepass")).hexdigest()[:32]


class Chat:
    """ChatOptions that have been checked. `compile` compiles the grammar of the tools."""

    def __init__(
        self, reader: Reader, chat_options: ChatOptions, compile: Callable[[Any], Grammar] | None = None
    ) -> None:
        if reader.tokenizer is None:
            raise UsageError("A chat is text, so it needs a tokenizer. Name one.")
        budget, think = chat_options.thinking_budget, chat_options.think
        if budget is not None and (type(budget) is not int or budget < 0):
            raise UsageError(f"`thinking_budget` is {budget!r:.40}; it must be a whole number, 0 or more.")
        if budget == 0 or (budget and think is None):
            think = budget > 0
        self._tokenizer, self._budget = reader.tokenizer, budget or None
        self._template = template = chat_options.template.thinking(think)
        self._compile = functools.partial(
            compile_grammar, tokenizer=reader.tokenizer, vocab_size=reader.model.config.vocab_size
        )
        tools = checked_tools(chat_options.tools)
        allowed, self._must_call = callable_tools(tools, chat_options.tool_choice)
        self._tools, self._call = tools if allowed else [], None
        if allowed:
            several = chat_options.parallel_tool_calls and not isinstance(chat_options.tool_choice, Mapping)
            self._call = (compile or self._compile)(call_grammar(allowed, template.calls, several))

    def turn(self, messages: Any, after: Snapshot | None, settings: Settings) -> tuple[str, Settings]:
        """The prompt for a reply, which is for `encode`, and `settings` with the reply's rules."""
        template, messages, answer = self._template, checked_messages(messages), settings.grammar
        begun, must_call = (begun_reply(messages) or "").strip(), self._must_call
        form = {"form": template.calls} if self._call else {}
        opener = "".join(template.calls[:2]) if self._call else ""
        if self._call and begun == opener.strip():
            messages[-1]["content"], begun, must_call = "", "", True
        prompt = template.compose(messages, after._tail if after else b"", self._untold(after))
        is_open = not begun and prompt.endswith((THOUGHT_START[:-1], THOUGHT_END))
        if begun:
            is_thinking = begun.rfind(THOUGHT_START) > begun.rfind(THOUGHT_END)
        else:
            is_thinking = prompt.rstrip().endswith((THOUGHT_START[:-1], THOUGHT_START))
        if not is_thinking and must_call:
            lead = "\n" if begun and not prompt.endswith("\n") else lead_after(prompt)
            prompt, is_open = prompt + lead + opener, False
        elif not is_thinking and answer:
            # The grammar alone shapes the answer, so the model cannot close the template's tag itself.
            prompt, is_open = prompt + ">" * is_open, False
        bridge = ">\n" + opener * must_call
        is_steered = self._budget or (is_thinking and (answer or must_call))
        own_stops = () if answer else template.stops or tuple(filter(None, [template.next_turn]))
        rules = ReplyRules(
            stops=settings.stop_strings + own_stops,
            next_turn=template.next_turn,
            is_open=is_open,
            is_thinking=is_thinking,
            is_begun=bool(begun),
            budget=self._budget,
            bridge=bridge,
            closing=self._literal(THOUGHT_END + bridge) if is_steered else None,
            answer=answer,
            opener=self._literal(opener) if answer and opener else None,
            call=self._call,
            must_call=must_call,
            metadata=self.metadata,
            **form,
        )
        # An empty list of end ids means that nothing is to end the text.
        end_ids = tuple(dict.fromkeys(settings.end_ids + template.end_ids)) if settings.end_ids else ()
        halts = rules.stops + rules.turning_points
        return prompt, dataclasses.replace(settings, reply=rules, stop_strings=halts, end_ids=end_ids)

    def encode(self, prompt: str, after: Snapshot | None, start_token: bool) -> str | list[int]:
        """A template may write the start token itself, and that is read only once."""
        ids = self._template.encode(prompt)
        is_added = start_token and (after is None or after.logits is None)
        return ids[1:] if is_added and ids[:1] == [self._tokenizer.start_id] else ids

    def history(self, messages: Any, after: Snapshot | None) -> tuple[str, str]:
        """See `Template.history`."""
        tail = after._tail if after else b""
        return self._template.history(checked_messages(messages), tail, self._untold(after))

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return {TOOLS_KEY: digest(self._tools)} if self._tools else {}

    def _untold(self, after: Snapshot | None) -> list[Tool]:
        is_told = after is not None and after.metadata.get(TOOLS_KEY) == self.metadata.get(TOOLS_KEY)
        return [] if is_told else self._tools

    def _literal(self, text: str) -> Grammar:
        return self._compile(re.compile("".join(f"\\U{ord(character):08x}" for character in text)))


def chat(
    reader: Reader, messages: Any, chat_options: ChatOptions, options: Mapping[str, Any], stream: bool
) -> Any:
    """`messages` is one conversation or a list of them."""
    asked = Chat(reader, chat_options)
    if is_iterable(messages) and not isinstance(messages, str | Mapping):
        messages = list(messages)
    is_many = isinstance(messages, list) and bool(messages) and isinstance(messages[0], list | tuple)
    conversations = messages if is_many else [messages]
    origins = reader.snapshots.origins(options["after"], len(conversations))
    plain = row_settings(options, len(conversations), reader.model.config.vocab_size, reader.tokenizer)
    turns = list(map(asked.turn, conversations, origins, plain))
    prompts = [asked.encode(p, o, options["start_token"]) for (p, _), o in zip(turns, origins, strict=True)]
    settings = [each for _, each in turns]
    is_search = options["beams"] not in (None, 1)
    rules = [each.reply for each in settings if each.reply]
    if is_search:
        if any(each.call or each.closing for each in rules):
            raise UsageError("Beam search follows no tools and no thinking budget. Leave out `beams`.")
        # Beams branch at every token, so their texts are divided into parts only at the end.
        pairs = zip(settings, rules, strict=True)
        settings = [dataclasses.replace(each, reply=None, stop_strings=own.stops) for each, own in pairs]
    call = Call(reader, prompts, {**options, "after": origins}, settings)
    if stream:
        return call.stream()
    results = call.run()
    if is_search:
        results = [_divided(reader, *pair) for pair in zip(results, rules, strict=True)]
    return results if is_many else results[0]


def _divided(reader: Reader, result: Generation | list[Generation], rules: ReplyRules) -> Any:
    if isinstance(result, list):
        return [_divided(reader, each, rules) for each in result]
    assert reader.tokenizer and result.text is not None
    reply = ReplyStream(rules, reader.tokenizer)
    text = reply.push_text(result.text) + reply.flush()
    return dataclasses.replace(result, text=text, reasoning_content="".join(reply.thoughts) or None)

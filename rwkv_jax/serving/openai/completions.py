"""Completions and chats. A whole reply is a stream that gives out nothing until its end."""

import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from rwkv_jax.model.texts import NO_IDS
from rwkv_jax.serving.jobs import Done, Progress, Reads, Sampling, SharedPrompt, Token, own_tokens
from rwkv_jax.serving.names import keys
from rwkv_jax.serving.openai.choices import ChatChoice, Choice, TextChoice
from rwkv_jax.serving.openai.schemas import MOST_CHOICES, Chat, Completion, Generating
from rwkv_jax.serving.openai.texts import listed, prompts_of
from rwkv_jax.serving.pacing import with_rests
from rwkv_jax.serving.refusals import Refusal, TooLarge
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.generate import chat as chats
from rwkv_jax.tasks.generate.seeds import row_seeds
from rwkv_jax.tasks.generate.settings import row_settings
from rwkv_jax.tasks.prompts import Prompt
from rwkv_jax.tasks.read import shared_openings
from rwkv_jax.tasks.score.documents import Document, Encoder, Origin, Text

_AS_IN_GENERATE = {
    "temperature", "top_p", "top_k", "typical_p", "presence_penalty", "frequency_penalty", "penalty_decay",
    "end_ids",
}  # fmt: skip


async def reply(service: Service, body: Completion | Chat) -> AsyncGenerator[dict[str, Any], None]:
    """The chunks of a stream, or else the one whole reply."""
    service.dispatcher.check_room()
    # One that only reads a state needs its turn just to look it up.
    async with service.locks.hold(keys("state", body.state, body.save_state) if body.save_state else []):
        async with service.locks.hold([] if body.save_state else keys("state", body.state)):
            after = await service.find(body.state)
        if body.save_state:
            service.states.check_room(body.save_state, replace=True)
        plan = await off_loop(Plan, service, body, after, keep_state=bool(body.save_state))
        await plan.echo()
        head, made = plan.head(), 0
        with service.running(plan.jobs) as events:
            async for index, event in events:
                choice = plan.choices[index]
                if not isinstance(event, Done):
                    choice.add(event)
                else:
                    made += len(event.result.tokens)
                    choice.end(event.result)
                    if body.save_state:
                        await off_loop(
                            service.states.put, body.save_state, event.result.snapshot, replace=True
                        )
                if body.stream:
                    yield head | {"choices": [choice.take(streaming=True)]}
    read = own_tokens(plan.prompts)
    usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
    if not body.stream:
        choices = await off_loop(lambda: [choice.take(streaming=False) for choice in plan.choices])
        yield head | {"choices": choices, "usage": usage}
    elif body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage}


class Plan:
    """A request, checked whole and tokenised. It has a job and a choice for each sample of each prompt."""

    def __init__(
        self, service: Service, body: Completion | Chat, after: Snapshot | None, keep_state: bool
    ) -> None:
        self._service, self._body = service, body
        tokenizer, source = service.tokenizer, _grammar(body)
        options = body.model_dump(include=_AS_IN_GENERATE) | {
            "max_tokens": _max_tokens(body, service.limits.max_completion_tokens),
            "logit_bias": {int(id_): amount for id_, amount in body.logit_bias.items()},
            "banned_tokens": (),
            "stop": body.stops,
            "grammar": None if source is None else service.grammar(source),
        }
        (settings,) = row_settings(options, 1, service.vocab_size, tokenizer)
        start_token: bool | None = body.start_token
        if isinstance(body, Chat):
            if body.functions:
                raise Refusal("`functions` is not supported. Give them as `tools`.")
            asked = body.tools, body.tool_choice, body.parallel_tool_calls, *body.thinking
            chat = chats.Chat(
                service.reader, chats.ChatOptions(service.template(body.template), *asked), service.grammar
            )
            rendered, settings = chat.turn([message.plain() for message in body.messages], after, settings)
            service.check_size([rendered])
            texts: list[Any] = [chat.encode(rendered, after, body.start_token)]
            self._top = body.top_logprobs * body.logprobs
        else:
            start_token = start_token if "start_token" in body.model_fields_set else None
            if body.best_of not in (None, body.n):
                raise Refusal(
                    "`best_of` is not supported. Ask for `n` choices with `logprobs`, and pick one."
                )
            texts, self._top = listed("prompt", body.prompt, MOST_CHOICES), body.logprobs or 0
        if len(texts) * body.n > MOST_CHOICES:
            raise TooLarge(
                f"{len(texts)} prompts with an `n` of {body.n} exceed the limit of {MOST_CHOICES} choices."
            )
        if body.save_state and len(texts) * body.n > 1:
            raise Refusal("`save_state` keeps one state, so it takes one prompt and an `n` of 1.")
        self.prompts = prompts_of(service, texts, after, start_token)
        self._check_reply(settings.max_tokens)
        self.jobs: list[Sampling] = []
        self.choices: list[Choice] = []
        self._echoes: list[str] = []
        # Clients that score a prompt ask for one more token, and drop the last entry whatever it is.
        keeping: Any = {"top": self._top, "keep_state": keep_state, "shows_end": getattr(body, "echo", False)}
        each = row_seeds(body.seed, len(texts)), shared_openings(self.prompts, service.dispatcher.cache)
        for text, prompt, seed, opening in with_rests(zip(texts, self.prompts, *each, strict=True)):
            shared = SharedPrompt(prompt, body.n, opening)
            if not isinstance(text, str):  # Not `decode`, which may add or drop what offsets do not count.
                text = b"".join(map(tokenizer.token_bytes, text)).decode(errors="replace")
            self._echoes.append(text)
            for sample in range(body.n):
                index = len(self.jobs)
                self.jobs.append(Sampling(service.reader, shared, settings, seed, index=sample, **keeping))
                if isinstance(body, Chat):
                    self.choices.append(ChatChoice(index, tokenizer, body.logprobs))
                else:
                    offset = 0 if body.echo else len(self._echoes[-1])
                    self.choices.append(TextChoice(index, tokenizer, body.logprobs is not None, offset))

    def _check_reply(self, max_tokens: int) -> None:
        """Each choice repeats its echo, so a small request can ask for a huge reply."""
        body, limits = self._body, self._service.limits
        echoed = 0
        if isinstance(body, Completion) and body.echo:
            echoed = body.n * own_tokens(self.prompts)
        if echoed > limits.max_prompt_tokens:
            raise TooLarge(
                f"This would echo {echoed:,} tokens, and the limit is {limits.max_prompt_tokens:,}. "
                "Lower `n`, or leave out `echo`."
            )
        count = (echoed + body.n * len(self.prompts) * max_tokens) * (1 + self._top)
        is_wanted = body.logprobs if isinstance(body, Chat) else body.logprobs is not None
        if is_wanted and count > limits.max_logprobs:
            raise TooLarge(
                f"This asks for up to {count:,} log-probabilities, and the limit is {limits.max_logprobs:,}. "
                "Ask for fewer choices, tokens or alternatives."
            )

    def head(self) -> dict[str, Any]:
        prefix, kind = "cmpl", "text_completion"
        if isinstance(self._body, Chat):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if self._body.stream else "chat.completion"
        name = self._service.name
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }

    async def echo(self) -> None:
        """Begin each choice with its prompt, if that is asked for."""
        body, service = self._body, self._service
        if isinstance(body, Chat) or not body.echo:
            return
        scored: list[list[Token]] = [[]] * len(self.prompts)
        if body.logprobs is not None:
            # The prompts have their start tokens already.
            encoder = Encoder(
                service.tokenizer, service.lm.model.config, False, alternatives=max(self._top, 1)
            )
            origin = await off_loop(Origin.of, self.prompts[0].after)
            texts = [Text(prompt.ids, 0) for prompt in self.prompts]
            documents = await off_loop(encoder.documents, texts, NO_IDS, origin)
            await service.results([Reads(documents, own_tokens(self.prompts))])
            pairs = zip(self.prompts, documents, strict=True)
            scored = await off_loop(lambda: [_tokens(*pair, self._top) for pair in pairs])
        for choice in self.choices:
            choice.add(Progress(self._echoes[choice.index // body.n], scored[choice.index // body.n]))


def _tokens(prompt: Prompt, document: Document, top: int) -> list[Token]:
    """With nothing before it, the first token is listed but has no score."""
    logprobs, ids = (part[:, :top].tolist() for part in document.alternatives)
    tops = [list(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]
    own = prompt.ids[prompt.opening :].tolist()
    unscored = len(own) - document.n_tokens
    scored = map(Token, own[unscored:], document.token_logprobs.tolist(), tops)
    return [*(Token(id_, None, []) for id_ in own[:unscored]), *scored]


def _max_tokens(body: Completion | Chat, limit: int) -> int:
    asked = getattr(body, "max_completion_tokens", None)
    if asked is None and "max_tokens" not in body.model_fields_set:
        return min(body.max_tokens + ((isinstance(body, Chat) and body.thinking[1]) or 0), limit)
    if (asked := body.max_tokens if asked is None else asked) > limit:
        raise TooLarge(f"This asks for {asked:,} tokens, and the limit is {limit:,}.")
    return asked


def _grammar(body: Generating) -> Any:
    wanted, grammar = body.response_format, body.grammar if (body.grammar or "").strip() else None
    if wanted is None or wanted.type == "text":
        return grammar
    if grammar is not None:
        raise Refusal("Give `response_format` or `grammar`, not both.")
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise Refusal('`response_format` needs `json_schema`: {"name": ..., "schema": {...}}.')
    return wanted.json_schema.definition

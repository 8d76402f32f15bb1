"""One choice of a reply, in the form of a completion or of a chat. It gives out what is new each time."""

from typing import Any

from rwkv_jax.serving.jobs import Progress, Token
from rwkv_jax.serving.openai.texts import piece_reader, token_name
from rwkv_jax.tasks.generate.results import Generation
from rwkv_jax.text import Tokenizer


class Choice:
    def __init__(self, index: int, tokenizer: Tokenizer, wants_logprobs: bool) -> None:
        self.index, self.finish_reason = index, ""
        self._tokenizer, self._wants_logprobs = tokenizer, wants_logprobs
        self._text, self._tokens = "", list[Token]()

    def add(self, progress: Progress) -> None:
        self._text += progress.text
        if self._wants_logprobs:
            self._tokens += progress.tokens

    def end(self, result: Generation) -> None:
        self.finish_reason = "length" if result.finish_reason == "length" else "stop"

    def take(self, streaming: bool) -> dict[str, Any]:
        text, tokens, self._text, self._tokens = self._text, self._tokens, "", []
        logprobs = self._logprobs(tokens) if self._wants_logprobs else None
        common = {"index": self.index, "logprobs": logprobs, "finish_reason": self.finish_reason or None}
        return common | self._content(text, streaming)

    def _content(self, text: str, streaming: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        raise NotImplementedError


class TextChoice(Choice):
    """`offset` is where its text begins, counted in characters from the start of the prompt."""

    def __init__(self, index: int, tokenizer: Tokenizer, wants_logprobs: bool, offset: int) -> None:
        super().__init__(index, tokenizer, wants_logprobs)
        self._offset, self._piece = offset, piece_reader(tokenizer)

    def _content(self, text: str, streaming: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._piece(token.id))
        return {
            "tokens": [token_name(self._tokenizer, token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float | None]:
        # As at OpenAI, the chosen token is always among them.
        return {token_name(self._tokenizer, id_): logprob for id_, logprob in (*token.top, token[:2])}


class ChatChoice(Choice):
    def __init__(self, index: int, tokenizer: Tokenizer, wants_logprobs: bool) -> None:
        super().__init__(index, tokenizer, wants_logprobs)
        self._role, self._thought, self._calls = {"role": "assistant"}, "", list[dict[str, Any]]()

    def add(self, progress: Progress) -> None:
        super().add(progress)
        self._thought += progress.thought

    def end(self, result: Generation) -> None:
        super().end(result)
        self._calls = result.tool_calls
        if self._calls and self.finish_reason != "length":  # A reply that was cut may have had more calls.
            self.finish_reason = "tool_calls"

    def _content(self, text: str, streaming: bool) -> dict[str, Any]:
        message: dict[str, Any] = self._role | {"content": text}
        if self._thought:
            message["reasoning_content"] = self._thought
        if self._calls and streaming:
            message["tool_calls"] = [call | {"index": index} for index, call in enumerate(self._calls)]
        elif self._calls:
            message |= {"tool_calls": self._calls, "content": text or None}
        self._role, self._thought = {}, ""
        return {"delta" if streaming else "message": message}

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        def entry(id_: int, logprob: float | None) -> dict[str, Any]:
            name, data = token_name(self._tokenizer, id_), self._tokenizer.token_bytes(id_)
            return {"token": name, "logprob": logprob, "bytes": list(data)}

        return {"content": [entry(*t[:2]) | {"top_logprobs": [entry(*x) for x in t.top]} for t in tokens]}

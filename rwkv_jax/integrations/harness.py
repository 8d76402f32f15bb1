"""A model for lm-evaluation-harness. Run as a module, it is the harness's command with this model added."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from rwkv_jax.errors import RWKVError, UsageError
from rwkv_jax.integrations.extras import needing
from rwkv_jax.lm import LanguageModel, load

with needing("eval", "The evaluation harness"):
    # The harness lists its own models only while it knows of no other, so they must come first.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs

__all__ = ["HarnessModel"]

# The settings of a task that `generate` shares, each with the value that changes nothing.
_SAMPLING = {"top_p": 1.0, "top_k": 0, "typical_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_ONLY_IF_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1}
# The harness passes these to every model. Here JAX chooses the device, and the library the batches.
_UNUSED = "batch_size", "max_batch_size", "device", "trust_remote_code"
# Requests between two writes to the cache of --use_cache: enough to fill a large GPU's batches.
_AT_ONCE = 1024

_Pair = tuple[tuple[str, str], list[int], list[int]]  # The texts, and the ids of each.


@register_model("rwkv-jax")
class HarnessModel(TemplateLM):
    """lm-evaluation-harness's model. `pretrained` is a `LanguageModel`, or a source and options for `load`.

    With `start_token`, every context follows the start token, as in RWKV's published scores. Without, only an
    empty one does, as with the harness's Hugging Face models.
    """

    def __init__(
        self, pretrained: LanguageModel | str | os.PathLike[str], *, start_token: bool = True, **options: Any
    ) -> None:
        super().__init__()
        options = {name: value for name, value in options.items() if name not in _UNUSED}
        self._lm, self._start_token = _loaded(pretrained, options), bool(start_token)
        if self._lm.tokenizer is None:
            raise UsageError("The harness works on text, and this model has no tokenizer. Name one.")
        self._tokenizer, self._template = self._lm.tokenizer, self._lm.template
        # How the template ends a prompt. The harness's requests are plain text, so this tells its chats.
        asking = self._template.render([{"role": "user", "content": "?"}])
        self._turn = asking[asking.rindex("?") + 1 :]
        self._is_chat = False

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        text = self._template.encode(string) if self._is_chat else string
        return self._tokenizer.encode(text) if isinstance(text, str) else text

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps its cached prompts under this name, so it differs between folders' templates."""
        # It asks only if it applies the template, and with cached prompts this is the only sign of that.
        self._is_chat = True
        return f"rwkv-jax-{self._template.name}-{xxhash.xxh3_64_hexdigest(self._template.saved.encode())}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness records this with its results."""
        if isinstance(chat_template, str) and chat_template != self._template.name:
            raise UsageError(
                f"The model's chat template is {self._template.name}. "
                f"Choose another with --model_args template={chat_template}."
            )
        return self._template.name if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The prompt that `lm.chat` would send. A last message of the assistant's is left open."""
        self._is_chat = True
        return self._template.render(chat_history)

    def _ends_turn(self, prompt: str) -> bool:
        return self._is_chat and prompt.endswith(self._turn)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if self._ends_turn(context):  # In a chat, the harness puts nothing before a choice.
            context, continuation = context + self._template.lead, continuation.lstrip(" ")
        kept = context.rstrip()
        first, both = self.tok_encode(kept), self.tok_encode(context + continuation)
        if both[: len(first)] == first:
            return first, both[len(first) :]
        # A token spans the boundary, and the harness's cut would leave part of the choice unscored.
        return first, self.tok_encode(context[len(kept) :] + continuation)

    def _loglikelihood_tokens(self, requests: Sequence[_Pair], **unused: Any) -> list[tuple[float, bool]]:
        """The harness has made an empty context the start token."""
        return self._in_parts("loglikelihood", [r[0] for r in requests], requests, self._score_pairs)

    def _score_pairs(self, requests: Sequence[_Pair]) -> list[tuple[float, bool]]:
        groups = defaultdict(list)
        for row, ((text, _), context, _) in enumerate(requests):
            groups[tuple(self._opened(context) if text else context)].append(row)
        alone = {context: rows[0] for context, rows in groups.items() if len(rows) == 1}
        shared = {context: rows for context, rows in groups.items() if len(rows) > 1}

        def endings(rows: Any) -> list[np.ndarray]:
            return [np.array(requests[row][2], np.int64) for row in rows]

        scored: list[tuple[Any, Any]] = []
        if alone:  # These pack into lanes, with no state to set aside.
            scores = self._lm.score(endings(alone.values()), contexts=list(alone), start_token=False)
            scored.append((alone.values(), scores))
        if shared:
            each = self._lm.score_choices(
                list(shared), list(map(endings, shared.values())), start_token=False
            )
            scored += zip(shared.values(), each, strict=True)
        results = {
            row: (float(logprob), bool(greedy))
            for rows, scores in scored
            for row, logprob, greedy in zip(rows, scores.logprob, scores.greedy, strict=True)
        }
        return [results[row] for row in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """There are no windows: every token is scored after all that came before it."""
        asked = [request.args for request in requests]
        texts = [text for text, *_ in asked]
        return self._in_parts(
            "loglikelihood_rolling", asked, texts, lambda x: self._lm.score(x).logprob.tolist()
        )

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        asked = [request.args for request in requests]
        rows = [(prompt, _settings(settings)) for prompt, settings, *_ in asked]
        return self._in_parts("generate_until", asked, rows, self._generate)

    def _generate(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
        is_chat = [self._ends_turn(prompt) for prompt, _ in rows]
        columns: dict[str, Any] = {name: [settings[name] for _, settings in rows] for name in rows[0][1]}
        # A worked answer has blank lines, so only the user's next turn ends a reply.
        next_turn = [self._template.next_turn] if self._template.next_turn else []
        columns["stop"] = [
            stop + next_turn * chat for stop, chat in zip(columns["stop"], is_chat, strict=True)
        ]
        results = self._lm.generate(
            [self._opened(self.tok_encode(prompt)) for prompt, _ in rows],
            **columns,
            seed=int(np.random.randint(2**31)),  # The harness's --seed sets this stream.
            start_token=False,
            keep_state=False,
        )
        return [
            self._template.reply(x.text) if chat else x.text for x, chat in zip(results, is_chat, strict=True)
        ]

    def _in_parts(
        self, kind: str, keys: Sequence[Any], items: Sequence[Any], run: Callable[[Any], list[Any]]
    ) -> list[Any]:
        """Hand each part's results to the harness's cache, so that an interrupted run keeps them."""
        results: list[Any] = []
        for start in range(0, len(items), _AT_ONCE):
            results += run(items[start : start + _AT_ONCE])
            for key, result in zip(keys[start : start + _AT_ONCE], results[start:], strict=True):
                self.cache_hook.add_partial(kind, key, result)
        return results

    def _opened(self, context: list[int]) -> list[int]:
        return [self.prefix_token_id, *context] if self._start_token or not context else context


def _loaded(pretrained: Any, options: Mapping[str, Any]) -> LanguageModel:
    if isinstance(pretrained, LanguageModel):
        if options:
            raise UsageError(f"The model is already loaded, so {next(iter(options))!r} cannot apply to it.")
        return pretrained
    known = list(inspect.signature(load).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise UsageError(
            f"There is no option {unknown[0]!r}. The options are start_token, {', '.join(known)}."
        )
    if isinstance(options.get("quantize"), int):
        raise UsageError("The harness read `quantize` as a number. Put it in quotes: quantize='0012'.")
    return load(pretrained, **options)


def _settings(asked: dict[str, Any]) -> dict[str, Any]:
    """A task's generation settings as `generate`'s options."""
    given = dict(normalize_gen_kwargs(asked))
    temperature = given.pop("temperature", 1.0)
    settings = {
        "temperature": temperature if given.pop("do_sample") else 0.0,
        "max_tokens": given.pop("max_gen_toks"),
        "stop": [text for text in given.pop("until") if text],
        **{name: given.pop(name, neutral) for name, neutral in _SAMPLING.items()},
    }
    for name, value in given.items():
        if value != _ONLY_IF_NEUTRAL.get(name):
            raise UsageError(
                f"The task sets {name}={value!r}, which this model cannot follow. It takes until, "
                f"max_gen_toks, do_sample, temperature, {', '.join(_SAMPLING)}."
            )
    return settings


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except RWKVError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

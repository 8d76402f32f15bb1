"""A model for lm-evaluation-harness. Run as a module, it is the harness's command with this model added."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
        self._tokenizer = self._lm.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._tokenizer.encode(string)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        """The harness has cut each pair by its own rule, and made an empty context the start token."""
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
        return self._lm.score([request.args[0] for request in requests]).logprob.tolist()

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        if not requests:
            return []
        rows = [_settings(request.args[1]) for request in requests]
        columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        results = self._lm.generate(
            [self._opened(self.tok_encode(request.args[0])) for request in requests],
            **columns,
            seed=int(np.random.randint(2**31)),  # The harness's --seed sets this stream.
            start_token=False,
            keep_state=False,
        )
        return [result.text for result in results]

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

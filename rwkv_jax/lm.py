"""A model and its tokenizer: text in, results out."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from jax.typing import DTypeLike

from rwkv_jax.checkpoints.files import as_tokenizer, open_checkpoint, read_model, saved_tokenizer
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.data.rows import Fields
from rwkv_jax.errors import UsageError
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.fingerprint import fingerprint
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.model import Model
from rwkv_jax.ops.wkv7.modes import choose_mode
from rwkv_jax.scoring.documents import Encoder
from rwkv_jax.scoring.job import Job, PathLike
from rwkv_jax.scoring.record import Options, Record, check_count
from rwkv_jax.scoring.scorer import Scorer
from rwkv_jax.scoring.scores import Scores, score_texts
from rwkv_jax.scoring.summary import Summary
from rwkv_jax.text import Tokenizer, default_tokenizer_name


def load(
    source: PathLike = "demo",
    *,
    tokenizer: Tokenizer | PathLike | None = None,
    mode: str = "auto",
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
) -> "LanguageModel":
    """Load a model as `load_model` does, with the tokenizer that is named, saved with it, or usual for it."""
    dtypes = resolve_dtypes(dtype, param_dtype)
    container = open_checkpoint(source)
    # What can be refused is refused before the weights are read.
    config = read_config(container)
    choose_mode(mode, dtypes[0], config.head_size, 1)
    chosen = _fitting(saved_tokenizer(container) if tokenizer is None else tokenizer, config.vocab_size)
    model, digests = read_model(container, *dtypes)
    lm = LanguageModel(model, chosen, mode=mode)
    lm._digests = digests
    lm._name = os.path.basename(os.path.normpath(source))  # noqa: PTH119
    return lm


class LanguageModel:
    """`tokenizer` is one, or its name or path. Left out, it follows the size of the vocabulary."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer | PathLike | None = None, *, mode: str = "auto"
    ) -> None:
        resolve_mode(model, mode)
        self._model, self._mode = model, mode
        self._tokenizer = _fitting(tokenizer, model.config.vocab_size)
        self._name: str | None = None
        self._digests: dict[str, str] = {}

    @property
    def model(self) -> Model:
        return self._model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None if there is none to be had, in which case ids work and text does not."""
        return self._tokenizer

    @property
    def mode(self) -> str:
        """The mode that reads text here: "rnn", "parallel" or "pallas"."""
        return resolve_mode(self._model, self._mode)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the weights, which is the same for any file name, device and dtype."""
        return fingerprint(self._model, self._digests)

    def __repr__(self) -> str:
        return f"LanguageModel({self._model}, {self._tokenizer}, mode {self.mode})"

    def score(
        self,
        texts: Any,
        *,
        contexts: Any = None,
        start_token: bool = True,
        batch_size: int | None = None,
        step_tokens: int | None = None,
    ) -> Scores:
        """Score one text or many, each a string or token ids, after one context for all or one a text.

        The start token, then the context, are read and not scored. `batch_size` and `step_tokens`, the lanes
        in a step and the tokens in each, change only speed and memory.
        """
        encoder = Encoder(self._tokenizer, self._model.config.vocab_size, bool(start_token))
        return score_texts(self._scorer(batch_size, step_tokens, True), encoder, texts, contexts)

    def score_files(
        self,
        inputs: PathLike | Iterable[PathLike],
        out: PathLike | None,
        *,
        text_field: str = "text",
        id_field: str | None = None,
        context_field: str | None = None,
        keep_fields: str | Iterable[str] = (),
        token_logprobs: bool = False,
        max_tokens: int | None = None,
        start_token: bool = True,
        format: str | None = None,
        lines: bool = False,
        overwrite: bool = False,
        batch_size: int | None = None,
        step_tokens: int | None = None,
    ) -> Summary:
        """Write a row of scores for each input row, as `rwkv-jax score` does. Call it again to resume."""
        keep = (keep_fields,) if isinstance(keep_fields, str) else tuple(keep_fields)
        options = Options(
            Fields(text_field, id_field, context_field, keep), start_token, token_logprobs, max_tokens
        )
        job = Job(inputs, out, options, format=format, lines=lines, overwrite=overwrite)
        return self._run_job(job, batch_size, step_tokens)

    def _run_job(self, job: Job, batch_size: int | None, step_tokens: int | None) -> Summary:
        options = job.options
        encoder = Encoder(
            self._tokenizer, self._model.config.vocab_size, bool(options.start_token), options.max_tokens
        )

        def identify() -> Record:
            return {
                "model": {"name": self._name, "fingerprint": self.fingerprint},
                "tokenizer": {key: getattr(self._tokenizer, key, None) for key in ("name", "fingerprint")},
                "dtype": self._model.dtype.name,
                "start_id": encoder.start_id,
            }

        return job.run(self._scorer(batch_size, step_tokens, options.token_logprobs), encoder, identify)

    def _scorer(self, batch_size: int | None, step_tokens: int | None, token_logprobs: bool) -> Scorer:
        check_count("batch_size", batch_size)
        check_count("step_tokens", step_tokens)
        return Scorer(
            self._model, self._mode, lanes=batch_size, length=step_tokens, token_logprobs=token_logprobs
        )


def _fitting(tokenizer: Tokenizer | PathLike | None, vocab_size: int) -> Tokenizer | None:
    if tokenizer is None and (tokenizer := default_tokenizer_name(vocab_size)) is None:
        return None
    opened = as_tokenizer(tokenizer)
    if opened.vocab_size > vocab_size:
        raise UsageError(
            f"The tokenizer {opened.name} has {opened.vocab_size} ids, but the model has {vocab_size}. "
            "Name the tokenizer that the model was trained with."
        )
    return opened

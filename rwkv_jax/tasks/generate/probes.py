"""Options that look into `generate`: alternatives, a function of the logits, and recorded values."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rwkv_jax.engine.batch import Batch
from rwkv_jax.engine.request import BurstInputs, Drawn, Start
from rwkv_jax.engine.sampler import Scores
from rwkv_jax.errors import UsageError
from rwkv_jax.model.patching import Checked, split_arrays
from rwkv_jax.model.programs import Program, traced_digest
from rwkv_jax.tasks.generate.results import Generation
from rwkv_jax.tasks.generate.samples import Sample
from rwkv_jax.tasks.inspect.collecting import Collector
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.score.documents import check_top


class Bias:
    """The change that a function makes is added as a bias, so results keep the model's log-probabilities."""

    def __init__(self, function: Any, vocab_size: int) -> None:
        if not callable(function):
            raise UsageError(f"`process_logits` must be a function of the logits; found {function!r:.40}.")
        structure, leaves, arrays = split_arrays(function)
        checked, row = Checked("logits", structure, leaves), jax.ShapeDtypeStruct((vocab_size,), jnp.float32)
        try:
            traced = jax.make_jaxpr(lambda *arguments: checked(*arguments))(row, *arrays)
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(
                f"{error}\n`process_logits` is traced by JAX, and gets one row's logits, {row.shape}."
            ) from error
        program = _biasing(Program(traced_digest(traced, constants=False), traced.jaxpr))
        self._run = functools.partial(program, traced.consts, arrays)
        self._spoilt: dict[int, Array] = {}  # For each batch, by its `id`, the rows in its last burst.

    def apply_to(self, batch: Batch) -> None:
        batch.bias_from = functools.partial(self._bias_from, id(batch))

    def check(self, batch: Batch, row: int) -> None:
        if np.asarray(self._spoilt[id(batch)])[row]:
            raise UsageError(
                "`process_logits` returned NaN, +inf, or -inf for every token, so there is nothing to draw."
            )

    def _bias_from(self, batch: int, logits: Scores, bias: Scores) -> Scores:
        bias, self._spoilt[batch] = self._run(logits, bias)
        return bias


class Probes:
    def __init__(self, reader: Reader, options: Mapping[str, Any]) -> None:
        size, function, names = reader.model.config.vocab_size, options["process_logits"], options["record"]
        self._top = check_top(options["top_logprobs"], size)
        self._bias = None if function is None else Bias(function, size)
        self._collector = Collector(reader, names) if names else None
        if (self._top or self._bias) and (options["beams"] or 1) > 1:
            raise UsageError("Beam search takes neither `top_logprobs` nor `process_logits`.")
        if isinstance(options["patches"], list | tuple) and options["cache"] is not None:
            raise UsageError("Prompts with patches of their own share no states. Leave out `cache`.")

    def check_stream(self) -> None:
        if self._top or self._collector:
            raise UsageError("A stream yields only text. For `top_logprobs` or `record`, use `generate`.")

    def sample(self, *arguments: Any) -> Sample:
        return _Probed(arguments, self._top, self._bias) if self._top or self._bias else Sample(*arguments)

    def record(self, prompts: Sequence[Prompt], groups: Sequence[Sequence[Generation]]) -> None:
        """Fill each result's `values`. Reading its tokens again costs far less than drawing them did."""
        if self._collector is None:
            return
        pairs = [(prompt, result) for prompt, group in zip(prompts, groups, strict=True) for result in group]
        texts = (
            (
                prompt._replace(ids=np.concatenate([prompt.ids, np.array(result.tokens, np.int32)])),
                len(prompt.ids) + np.arange(len(result.tokens)),
            )
            for prompt, result in pairs
        )
        for (_, result), values in zip(pairs, self._collector.run(texts), strict=True):
            result.values.update(values)


class _Probed(Sample):
    """It takes a token a burst, so that the decoding program is the one that every other call uses."""

    def __init__(self, arguments: tuple[Any, ...], top: int, bias: Bias | None) -> None:
        super().__init__(*arguments, top=top)  # type: ignore[misc]
        self._bias, self.is_watched = bias, True

    def order(self, batch: Batch, rows: list[int], orders: BurstInputs) -> None:
        if self._bias:
            self._bias.apply_to(batch)
        super().order(batch, rows, orders)

    def follow(self, batch: Batch, rows: list[int], drawn: Drawn) -> None:
        if self._bias and drawn.counts[rows[0]]:
            self._bias.check(batch, rows[0])
        super().follow(batch, rows, drawn)
        self.is_watched = True

    def on_end(self, states: list[Start]) -> None:
        super().on_end(states)
        if self._top:
            (result,) = self.results
            pairs = np.array(self.alternatives[: len(result.tokens)]).reshape(-1, self._top, 2)
            ids, logprobs = pairs[..., 0].astype(np.int32), pairs[..., 1].astype(np.float32)
            self.results = [dataclasses.replace(result, top_ids=ids, top_logprobs=logprobs)]


@functools.lru_cache(32)
def _biasing(program: Program) -> Callable[..., tuple[Scores, Array]]:
    @jax.jit
    def bias_from(constants: Any, arrays: Any, logits: Scores, bias: Scores) -> tuple[Scores, Array]:
        (new,) = jax.vmap(lambda row: jax.core.eval_jaxpr(program.jaxpr, constants, row, *arrays))(logits)
        return bias + (new - logits), jnp.isfinite(logits.max(1)) & ~jnp.isfinite(new.max(1))

    return bias_from

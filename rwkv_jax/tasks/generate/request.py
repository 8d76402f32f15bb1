"""A call to generate: checked whole, and then run."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rwkv_jax import devices
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.prefix_cache import check_cache
from rwkv_jax.engine.reading import Reader
from rwkv_jax.engine.shapes import data_ways
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.texts import check_count
from rwkv_jax.tasks.generate.batch import Batch, Keeping
from rwkv_jax.tasks.generate.beams import search
from rwkv_jax.tasks.generate.bursts import start_batch
from rwkv_jax.tasks.generate.results import Draft, Generation
from rwkv_jax.tasks.generate.seeds import row_seeds, sampler_state
from rwkv_jax.tasks.generate.settings import STEPS_CHECKED, row_settings

_MOST_BEAMS = 4096
_ROWS_ON_CPU, _ROWS_ON_ACCELERATOR, _BATCH_BYTES = 16, 256, 2**32


class Request:
    """`options` holds every option of `LanguageModel.generate`."""

    def __init__(self, reader: Reader, texts: list[Any], options: Mapping[str, Any]) -> None:
        for name in ("n", "beams", "batch_size"):
            check_count(name, options[name])
        check_cache(options["cache"])
        self._reader, self._keeping = reader, Keeping(bool(options["keep_state"]), options["cache"])
        self._n, self._beams = options["n"], options["beams"] or 1
        if self._beams == 1 and len(texts) * (self._n or 1) > 1:
            self._reader = reader = reader.for_batches
        if options["end_ids"] is None:
            options = {**options, "end_ids": list(special_ids(reader.model.config, reader.tokenizer)[1])}
        self._settings = row_settings(options, len(texts), reader.model.config.vocab_size, reader.tokenizer)
        self._seeds = row_seeds(options["seed"], len(texts))
        if self._beams > 1:
            self._check_search()
        usual = _ROWS_ON_CPU if devices.on_cpu() else _ROWS_ON_ACCELERATOR
        fitting = 1 << max((_BATCH_BYTES // reader.state_bytes).bit_length() - 1, 0)
        self._rows = options["batch_size"] or min(usual, fitting) * data_ways(reader.model)
        self._prompts = reader.prompts(texts, options["after"], options["start_token"])
        for index, prompt in enumerate(self._prompts):
            if not len(prompt.ids) and (prompt.after is None or prompt.after.logits is None):
                raise UsageError(f"Prompt {index} has nothing to go on from. Give text, or the start token.")

    def run(self) -> list[Any]:
        """For each prompt a result or, with `n`, a list of them."""
        n = self._n or 1
        if self._beams > 1:
            groups = [search(self._reader, root, self._beams, n, self._keeping) for root in self._drafts(1)]
        else:
            results = list(self._sample(n))
            groups = [results[index : index + n] for index in range(0, len(results), n)]
        return groups if self._n else [group[0] for group in groups]

    def single(self) -> Batch:
        """The batch of a request that is for one sample."""
        if self._n or self._beams > 1 or len(self._prompts) != 1:
            raise UsageError("A stream is of one prompt, without `n` or `beams`. Use `generate` for more.")
        if self._reader.tokenizer is None:
            raise UsageError("A stream yields text, so it needs a tokenizer. Name one, or use `generate`.")
        return start_batch(self._reader, list(self._drafts(1)), self._keeping)

    def _drafts(self, n: int) -> Iterator[Draft]:
        for end in self._reader.ends(self._prompts, self._keeping.cache):
            after = end.prompt.after
            earlier = after._sampler if after and not end.read else None
            for index in range(n):
                sampler = sampler_state(self._seeds[end.row], index, earlier)
                yield Draft(end, self._settings[end.row], sampler, self._reader.tokenizer)

    def _sample(self, n: int) -> Iterator[Generation]:
        drafts, total = self._drafts(n), max(n * sum(s.max_tokens for s in self._settings), 1)
        made = spared = 0
        with TokenBar("Generating") as bar:
            while group := list(itertools.islice(drafts, self._rows)):
                batch = start_batch(self._reader, group, self._keeping)
                while live := sum(not draft.reason for draft in group):
                    batch.advance()
                    made += live
                    bar.show((made + spared) / total, made)
                spared += sum(draft.settings.max_tokens - len(draft.tokens) for draft in group)
                yield from batch.results()

    def _check_search(self) -> None:
        if self._beams > _MOST_BEAMS:
            raise UsageError(f"beams is {self._beams}, and the limit is {_MOST_BEAMS}.")
        if (self._n or 1) > self._beams:
            raise UsageError(
                f"n is {self._n}, but {self._beams} beams find at most that many. Raise `beams`."
            )
        for s in self._settings:
            if s.grammar:
                raise UsageError("Beam search does not follow a grammar. Leave out `beams` or `grammar`.")
            temperatures = set(map(s.temperature, range(min(s.max_tokens, STEPS_CHECKED))))
            if s.top_k or s.top_p < 1 or s.typical_p < 1 or temperatures - {0, 1}:
                raise UsageError(
                    "Beam search does not sample. Leave out `beams`, or else temperature, top_k, top_p and "
                    "typical_p."
                )

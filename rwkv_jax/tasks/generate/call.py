"""A call to generate: checked whole, and then run."""

from collections.abc import Iterator, Mapping
from typing import Any

from rwkv_jax import devices
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.prefix_cache import check_cache
from rwkv_jax.engine.sampler import Settings
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.texts import check_count
from rwkv_jax.tasks.generate.beams import Search
from rwkv_jax.tasks.generate.probes import Probes
from rwkv_jax.tasks.generate.samples import Sample, StateKeeper, check_prompt
from rwkv_jax.tasks.generate.seeds import row_seeds
from rwkv_jax.tasks.generate.settings import STEPS_CHECKED, row_settings
from rwkv_jax.tasks.generate.streams import Stream
from rwkv_jax.tasks.inspect.patches import patched_reader
from rwkv_jax.tasks.prompts import Reader, finding_parent_ids
from rwkv_jax.tasks.read import Reading, shared_openings
from rwkv_jax.tasks.running import warn_of_failures

_MOST_BEAMS = 4096
_SCORES_A_ROW = 12  # About as many arrays of the logits' size as a row has while it is sampled.


class Call:
    """`options` holds every option of `LanguageModel.generate`."""

    def __init__(
        self,
        reader: Reader,
        texts: list[Any],
        options: Mapping[str, Any],
        settings: list[Settings] | None = None,
    ) -> None:
        """`settings` are those of `options`, if they have been made already."""
        for name in ("n", "beams", "batch_size"):
            check_count(name, options[name])
        check_cache(options["cache"])
        if options["patches"] is not None:
            reader = patched_reader(reader, options["patches"], len(texts))
        self._probes = Probes(reader, options)
        self._reader, self._keeping = (
            reader,
            StateKeeper(reader, bool(options["keep_state"]), options["cache"]),
        )
        self._n, self._beams, self._rows = options["n"], options["beams"] or 1, options["batch_size"]
        if options["end_ids"] is None:
            options = {**options, "end_ids": list(special_ids(reader.model.config, reader.tokenizer)[1])}
        vocab_size = reader.model.config.vocab_size
        self._settings = settings or row_settings(options, len(texts), vocab_size, reader.tokenizer)
        self._seeds = row_seeds(options["seed"], len(texts))
        if self._beams > 1:
            self._check_search()
        self._prompts = reader.prompts(texts, options["after"], options["start_token"])
        if isinstance(options["patches"], list | tuple):
            self._prompts = [prompt._replace(owner=row) for row, prompt in enumerate(self._prompts)]
        for index, prompt in enumerate(self._prompts):
            check_prompt(prompt, f"Prompt {index}")

    def run(self) -> list[Any]:
        """For each prompt a result or, with `n`, a list of them."""
        n, cache = self._n or 1, self._keeping.cache
        size = (
            1 << (self._beams - 1).bit_length()
            if self._beams > 1
            else self._batch_size(n * len(self._prompts))
        )
        groups: list[list[Any]] = []
        running: list[Sample | Search] = []

        def begin() -> Iterator[Sample | Search]:
            each = self._prompts, self._settings, self._seeds, shared_openings(self._prompts, cache)
            for prompt, settings, seed, opening in zip(*each, strict=True):
                reading = Reading(self._reader, prompt, cache=cache, opening=opening)
                if self._beams > 1:
                    groups.append([Search(reading, settings, seed, self._keeping, self._beams, n, size)])
                else:
                    groups.append(
                        [self._probes.sample(reading, settings, seed, i, self._keeping) for i in range(n)]
                    )
                running.extend(groups[-1])
                yield from groups[-1]

        engine, spared = Engine(self._reader.replicas, begin(), batch_sizes=[size]), 0
        total = sum(len(prompt.ids) for prompt in self._prompts)
        total += max(n, self._beams) * sum(settings.max_tokens for settings in self._settings)
        parents = finding_parent_ids(self._prompts if self._keeping.snapshot else ())
        with parents, TokenBar("Searching" if self._beams > 1 else "Generating") as bar:
            while engine.step() or running:
                for request in running:
                    if request.error:
                        raise request.error
                    spared += request.finished * (request.settings.max_tokens - len(request.draft.tokens))
                running[:] = [request for request in running if not request.finished]
                bar.show(
                    (engine.tokens_read + engine.tokens_drawn + spared) / max(total, 1), engine.tokens_drawn
                )
        warn_of_failures([all(request.is_finite for request in group) for group in groups])
        results = [[result for request in group for result in request.results] for group in groups]
        self._probes.record(self._prompts, results)
        return results if self._n else [group[0] for group in results]

    def stream(self) -> Stream:
        if self._n or self._beams > 1 or len(self._prompts) != 1:
            raise UsageError("A stream is of one prompt, without `n` or `beams`. Use `generate` for more.")
        if self._reader.tokenizer is None:
            raise UsageError("A stream yields text, so it needs a tokenizer. Name one, or use `generate`.")
        keeping = self._keeping
        self._probes.check_stream()
        reading = Reading(self._reader, self._prompts[0], keep=keeping.is_any, cache=keeping.cache)
        sample = self._probes.sample(reading, self._settings[0], self._seeds[0], 0, keeping)
        return Stream(reading, sample, keeping)

    def _batch_size(self, rows: int) -> int:
        """For each copy of the model. By default the batch takes at most half of the free memory."""
        replicas = self._reader.replicas
        ways, tuning = len(replicas.places()), replicas.tuning
        row_bytes = replicas.state_bytes + 4 * _SCORES_A_ROW * self._reader.model.config.vocab_size
        if self._rows:
            most = -(-self._rows // ways)
        else:
            free = devices.free_bytes() if rows > 1 else 0
            most = max((size for size in tuning.batch_sizes if 2 * size * row_bytes <= free), default=1)
        return tuning.batch_for(-(-rows // ways), row_bytes, most)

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

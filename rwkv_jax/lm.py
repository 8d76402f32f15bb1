"""A model and its tokenizer: text in, results out."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from rwkv_jax.checkpoints.blends import Lora, read_choices
from rwkv_jax.checkpoints.files import open_checkpoint, read_model, store_model
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.checkpoints.templates import stated_template
from rwkv_jax.checkpoints.tokenizers import fitting_tokenizer, saved_tokenizer
from rwkv_jax.data.rows import Fields
from rwkv_jax.devices import MeshLike, check_mesh_context, make_mesh
from rwkv_jax.display.words import byte_size
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.errors import UsageError
from rwkv_jax.jobs.scoring.corpus import Scorer
from rwkv_jax.jobs.scoring.job import Job, PathLike, Shard
from rwkv_jax.jobs.scoring.record import Options
from rwkv_jax.jobs.scoring.summary import Summary
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.config import kernel_heads
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.model import Model, check_model, model_card
from rwkv_jax.model.patching import Patch
from rwkv_jax.model.placing import shard_model
from rwkv_jax.model.programs import check_code_is_unchanged
from rwkv_jax.model.state import State
from rwkv_jax.model.texts import check_count, is_iterable, one_or_many
from rwkv_jax.ops.wkv7.check import check_kernel
from rwkv_jax.ops.wkv7.modes import choose_mode
from rwkv_jax.program_cache import keep_compiled_programs
from rwkv_jax.snapshots.factory import Saved, SnapshotFactory
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.embed import embed_texts
from rwkv_jax.tasks.generate.call import Call
from rwkv_jax.tasks.generate.chat import ChatOptions, chat
from rwkv_jax.tasks.generate.streams import Stream
from rwkv_jax.tasks.inspect.collecting import Collector
from rwkv_jax.tasks.inspect.lens import Lens
from rwkv_jax.tasks.inspect.patches import Patches, patched_reader
from rwkv_jax.tasks.inspect.results import Trace
from rwkv_jax.tasks.inspect.texts import lens_of_text, one_prompt, trace_text
from rwkv_jax.tasks.positions import with_positions
from rwkv_jax.tasks.prompts import Reader, check_untraced
from rwkv_jax.tasks.read import read_snapshots, read_texts
from rwkv_jax.tasks.score.documents import Encoder, check_top
from rwkv_jax.tasks.score.in_memory import score_choices, score_texts
from rwkv_jax.tasks.score.scores import Scores
from rwkv_jax.tasks.transcripts import ChatEncoder, Transcript
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.chat import Template, choose_template, likely_template

After = Saved | Iterable[Saved | None] | None
Method = TypeVar("Method", bound=Callable[..., Any])


def load(
    source: PathLike = "demo",
    *,
    tokenizer: Tokenizer | PathLike | None = None,
    template: Template | str | None = None,
    like: Model | None = None,
    mode: str = "auto",
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    lora: Lora | None = None,
    cache_size: int | None = None,
    cache_overflow: str | None = None,
    mesh: MeshLike | None = None,
) -> "LanguageModel":
    """Load a model as `load_model` does, with its own tokenizer and chat template, or those named."""
    dtypes, adapters = resolve_dtypes(dtype, param_dtype), read_choices(lora)
    grid = None if mesh is None else make_mesh(mesh)
    container = open_checkpoint(source)
    keep_compiled_programs()
    # What can be refused is refused before the weights are read.
    config = read_config(container, like)
    choose_mode(mode, dtypes[0], kernel_heads(config), 1)
    chosen = fitting_tokenizer(saved_tokenizer(container) if tokenizer is None else tokenizer, config)
    chat_format = choose_template(template or stated_template(container, config.vocab_size))
    with explaining_memory("loading"):
        cache = cache_size, cache_overflow
        model = read_model(container, *dtypes, adapters, quantize, cache, grid, like=like)
    lm = LanguageModel(model, chosen, template=chat_format, mode=mode)
    sources = source, *(adapter.path for adapter in adapters)
    lm._snapshots.name = " + ".join(os.path.basename(os.path.normpath(x)) for x in sources)  # noqa: PTH119
    return lm


def _doing(work: str) -> Callable[[Method], Method]:
    """For a method that runs the model."""

    def decorate(method: Any) -> Any:
        @functools.wraps(method)
        def guarded(self: "LanguageModel", *arguments: Any, **options: Any) -> Any:
            check_untraced(method.__name__, (self._model, arguments, options))
            check_mesh_context(self._model.mesh)
            with explaining_memory(work):
                return method(self, *arguments, **options)

        return guarded

    return decorate


class LanguageModel:
    """`tokenizer` is one, or its name or path. Left out, it and `template` follow the vocabulary's size.

    `mesh` moves the model to it. A model with none scores, and generates batches, on every local device.
    """

    @explaining_memory("loading")
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | PathLike | None = None,
        *,
        template: Template | str | None = None,
        mode: str = "auto",
        mesh: MeshLike | None = None,
    ) -> None:
        check_model(model)
        check_code_is_unchanged(model)
        if mesh is not None:
            model = shard_model(model, make_mesh(mesh))
        resolve_mode(model, mode)
        check_kernel(mode, model.dtype, kernel_heads(model.config))
        self._model, self._mode = model, mode
        self._tokenizer = fitting_tokenizer(tokenizer, model.config)
        self._template = choose_template(template or likely_template(model.config.vocab_size))
        self._template = self._template.bound(self._tokenizer)
        self._snapshots = SnapshotFactory(model, self._tokenizer)
        self._reader = Reader(self._snapshots, mode)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None if there is none to be had, in which case ids work and text does not."""
        return self._tokenizer

    @property
    def template(self) -> Template:
        """The chat template that `chat` uses. It has a `name`, and `render(messages)` gives a prompt."""
        return self._template

    @property
    def mode(self) -> str:
        """The mode that reads text here: "rnn", "parallel" or "pallas"."""
        return resolve_mode(self._model, self._mode)

    @property
    def fingerprint(self) -> str:
        """A digest of the weights and any adapter, changed parts and patches.

        Without code of your own in it, it is the same for any file name, device and dtype.
        """
        return self._snapshots.fingerprint

    def save(self, path: PathLike) -> None:
        """Write the model with its tokenizer and chat template, as a `.safetensors` file or in a folder."""
        store_model(self.model, path, self.tokenizer, self.template.saved)

    def __repr__(self) -> str:
        return f"LanguageModel({self._model}, {self._tokenizer}, mode {self.mode})"

    def _repr_html_(self) -> str:
        state = self._reader.replicas.state_bytes - 4 * self._model.config.vocab_size
        rows = [
            ("state", f"{byte_size(state)} a text"),
            ("tokenizer", self._tokenizer.name if self._tokenizer else "none"),
            ("mode", self.mode),
        ]
        return model_card(self._snapshots.name or "LanguageModel", self._model, *rows)

    @_doing("scoring")
    def score(
        self,
        texts: Any,
        *,
        contexts: Any = None,
        after: After = None,
        start_token: bool = True,
        top_logprobs: int | None = None,
        patches: Patches | Sequence[Patches] | None = None,
        batch_size: int | None = None,
        step_tokens: int | None = None,
    ) -> Scores:
        """Score one text or many, each a string or token ids, after one context for all or one a text.

        The order is `after` (or else the start token), context, text; only the text is scored. `batch_size`
        and `step_tokens`, the lanes in a step and the tokens in each, change only speed and memory.
        `patches` are those of `patch`, for all texts, or in a list with the arrays of each.
        """
        top = check_top(top_logprobs, self._model.config.vocab_size)
        texts = one_or_many("texts", texts)[0]
        reader = self._reader if patches is None else patched_reader(self._reader, patches, len(texts))
        encoder = Encoder(self._tokenizer, self._model.config, start_token, alternatives=top)
        tuning = reader.replicas.tuning_for(batch_size, step_tokens)
        return score_texts(reader, encoder, texts, contexts, after, tuning)

    @_doing("reading")
    def score_choices(
        self, contexts: Any, choices: Any, *, after: After = None, start_token: bool = True
    ) -> Any:
        """Read each context once, and score its choices: a list of texts for all, or one list a context.

        One context gives a `Scores` with an entry a choice, and a list of contexts gives a list of those.
        """
        encoder = Encoder(self._tokenizer, self._model.config, start_token)
        return score_choices(self._reader, encoder, contexts, choices, after)

    @_doing("scoring")
    def score_files(
        self,
        inputs: PathLike | Iterable[PathLike],
        out: PathLike | None,
        *,
        text_field: str = "text",
        id_field: str | None = None,
        context_field: str | None = None,
        keep_fields: str | Iterable[str] = (),
        keep_all: bool = False,
        after: Saved | None = None,
        token_logprobs: bool = False,
        top_logprobs: int | None = None,
        max_tokens: int | None = None,
        start_token: bool = True,
        format: str | None = None,
        lines: bool = False,
        overwrite: bool = False,
        shard: Shard | None = None,
        batch_size: int | None = None,
        step_tokens: int | None = None,
    ) -> Summary:
        """Write a row of scores for each input row, as `rwkv-jax score` does. Call it again to resume.

        `shard`, as "I/N" or (I, N), scores only that share. With "hosts", the processes of `jax.distributed`
        all make this call and share the work.
        """
        is_list = is_iterable(keep_fields) and not isinstance(keep_fields, str)
        keep: tuple[Any, ...] = tuple(keep_fields) if is_list else (keep_fields,)
        fields = Fields(text_field, id_field, context_field, keep, keep_all)
        options = Options(fields, start_token, token_logprobs, max_tokens, top_logprobs)
        job = Job(inputs, out, options, format=format, lines=lines, overwrite=overwrite, shard=shard)
        return job.run(Scorer(self._reader, options, after, batch_size, step_tokens))

    @_doing("reading")
    def embed(self, texts: Any, *, layer: int | Iterable[int] = -1, pool: str = "last") -> np.ndarray:
        """A float32 vector [N, D] for each text, from the output of `layer`. They are not normalised.

        The last layer's has passed the final norm, as in `hidden_states`. `pool` is "last", for the last
        token's, or "mean", over the text's tokens. An empty text has the start token's. A list of layers
        gives [N, L, D], in one pass.
        """
        return embed_texts(self._reader, one_or_many("texts", texts)[0], layer, pool)

    @_doing("reading")
    def read(
        self,
        text: Any,
        *,
        after: After = None,
        start_token: bool = True,
        metadata: Mapping[str, Any] | None = None,
        cache: PrefixCache | None = None,
    ) -> Any:
        """Read one text into a `Snapshot`, or many into a list of them. Each gets a copy of `metadata`."""
        texts, is_one = one_or_many("text", text)
        snapshots = read_texts(self._reader, texts, after, start_token, metadata, cache)
        return snapshots[0] if is_one else snapshots

    def read_iter(
        self,
        texts: Any,
        *,
        every: int | None = None,
        at: Any = None,
        after: After = None,
        start_token: bool = True,
        metadata: Any = None,
    ) -> Iterator[tuple[int, Snapshot]]:
        """Yield (row, snapshot) in order: at the end of each text, and after every `every` of its tokens.

        With `at`, it yields only after those numbers of tokens, of which -1 is the end. `at` and `metadata`
        are one for all, or one a text. It takes texts as it needs them and reads them in batches, so memory
        stays bounded.
        """
        check_count("every", every)
        if every and at is not None:
            raise UsageError("Give `every` or `at`, but not both.")
        check_untraced("read_iter", (self._model, texts))
        check_mesh_context(self._model.mesh)
        prompts = self._reader.lazy_prompts(texts, after, start_token)
        return _explaining("reading", read_snapshots(self._reader, prompts, every, at, metadata))

    def snapshot(
        self, state: State, *, logits: ArrayLike | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Snapshot:
        """Wrap a state with a batch of one. Without `logits` [V], whatever follows reads the start token."""
        return self._snapshots.wrap(state, logits, metadata)

    @explaining_memory("reading")
    def restore(self, path: Saved, *, force: bool = False) -> Snapshot:
        """Open a saved snapshot or a tuned-state file, or take a snapshot, and check that it is this model's.

        With `force`, another model's is accepted where its shapes fit, and becomes this one's.
        """
        return self._snapshots.restore(path, force)

    @_doing("generating")
    def generate(
        self,
        prompt: Any,
        *,
        after: After = None,
        max_tokens: Any = 128,
        temperature: Any = 1.0,
        top_p: Any = 1.0,
        top_k: Any = 0,
        typical_p: Any = 1.0,
        presence_penalty: Any = 0.0,
        frequency_penalty: Any = 0.0,
        penalty_decay: Any = 1.0,
        logit_bias: Any = None,
        banned_tokens: Any = (),
        stop: Any = (),
        end_ids: Any = None,
        grammar: Any = None,
        seed: Any = None,
        n: int | None = None,
        beams: int = 1,
        start_token: bool = True,
        keep_state: bool = True,
        top_logprobs: int | None = None,
        process_logits: Callable[[Any], Any] | None = None,
        patches: Patches | Sequence[Patches] | None = None,
        record: str | Iterable[str] = (),
        cache: PrefixCache | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Continue one prompt into a `Generation`, or many into a list. With `n`, each gives a list of `n`.

        The options from `after` to `seed` are one for all, or a list with one a prompt. `temperature` is 0
        for greedy, and may be a function of the step. `stop` holds strings and ids. An empty prompt after a
        result's snapshot, with no seed, carries on that result's random stream and penalty counts. `grammar`
        is a JSON schema as a dict, a compiled regular expression, or a Lark or GBNF grammar as a string.

        `process_logits` is traced, and changes one row's logits [V] before any other setting. `patches` are
        as in `score`. The values that `record` names are in each result's `values`, with a row a token.
        """
        options = dict(locals())
        texts, is_one = one_or_many("prompt", prompt)
        results = Call(self._reader, texts, options).run()
        return results[0] if is_one else results

    @_doing("generating")
    def stream(self, prompt: Any, **options: Any) -> Stream:
        """`generate` for one prompt, as an iterator of strings. Once it ends, `.result` is the result."""
        return Call(self._reader, one_or_many("prompt", prompt)[0], _complete(options)).stream()

    @_doing("generating")
    def chat(
        self,
        messages: Any,
        *,
        template: Template | str | None = None,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        think: bool | None = None,
        thinking_budget: int | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Reply to a list of {"role", "content"} messages, or to many such lists, with `generate`'s options.

        `template` is "world", "g1", "g1-think" or "raven"; by default it is the model's. After an earlier
        reply's snapshot, pass only the new messages. With `stream`, it returns what `stream` does.
        The options for tools are OpenAI's. `thinking_budget` is the most tokens that a thought may take.
        """
        chosen = self._template if template is None else choose_template(template).bound(self._tokenizer)
        chat_options = ChatOptions(chosen, tools, tool_choice, parallel_tool_calls, think, thinking_budget)
        return chat(self._reader, messages, chat_options, _complete(options), stream)

    def encode_chat(
        self,
        messages: Any,
        *,
        template: Template | str | None = None,
        tools: Any = None,
        start_token: bool = True,
    ) -> Transcript:
        """A conversation's `ids`, and a `mask` of the assistant's tokens with those that end each reply.

        The ids are the prompt that `chat` sends for the last reply, and then that reply if it is given.
        A reply with `"weight": 0` is left out of the mask.
        """
        chosen = self._template if template is None else choose_template(template)
        encoder = ChatEncoder(chosen, self._tokenizer, self._model.config)
        return encoder.encode(messages, tools, start_token=start_token)

    @_doing("tracing")
    def trace(
        self,
        text: Any,
        names: str | Iterable[str] = (),
        *,
        patches: Mapping[str, Patch] | None = None,
        at: ArrayLike = -1,
        after: Saved | None = None,
        start_token: bool = True,
        max_bytes: float | None = None,
    ) -> Trace:
        """Read one text, and keep the values that `names` match, for every token. `hook_points` lists them.

        Each of `patches` gets the whole text's value, [T, ...], so it may depend on position. Position 0 is
        the start token, if one is read. A "state" is kept, and patched, after each position in `at`.
        """
        prompt = one_prompt(self._reader, text, after, start_token)
        return trace_text(self._reader, prompt, names, patches, at, max_bytes)

    @_doing("tracing")
    def trace_iter(
        self,
        texts: Any,
        names: str | Iterable[str],
        *,
        at: Any = None,
        after: After = None,
        start_token: bool = True,
    ) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Yield (row, values by name) for each of many texts, in order. Each value is float32 [P, ...].

        `at` has positions as `trace` counts them: one list for all, or one a text. By default it is every
        one. It takes texts as it needs them and reads them in batches, so memory stays bounded.
        """
        prompts = with_positions(self._reader.lazy_prompts(texts, after, start_token), at, in_tokens=False)
        return _explaining("tracing", enumerate(Collector(self._reader, names).run(prompts)))

    @_doing("tracing")
    def logit_lens(
        self,
        text: Any,
        *,
        after: Saved | None = None,
        start_token: bool = True,
        max_bytes: float | None = None,
    ) -> Lens:
        """What each layer would predict after each token of one text, if it were the last layer."""
        return lens_of_text(self._reader, one_prompt(self._reader, text, after, start_token), max_bytes)

    def patch(self, patches: Mapping[str, Patch]) -> "LanguageModel":
        """A twin that applies `patches` in all that it does. It shares this one's weights and snapshots.

        Each function gets one token's value, without batch or time axes. To patch by position, see `trace`.
        The arrays and numbers of a `jax.tree_util.Partial` are data, so new values compile nothing.
        """
        twin, reader = copy.copy(self), patched_reader(self._reader, patches)
        twin._model, twin._snapshots, twin._reader = reader.model, reader.snapshots, reader
        return twin


def _explaining(work: str, results: Iterator[Any]) -> Iterator[Any]:
    with explaining_memory(work):
        yield from results


def _complete(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with `generate`'s defaults for the rest."""
    defaults = inspect.unwrap(LanguageModel.generate).__kwdefaults__ or {}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise UsageError(f"There is no option {unknown[0]!r}. The options are {', '.join(defaults)}.")
    return {**defaults, **options}

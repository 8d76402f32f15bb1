"""Tracing one text, whole and in a row of its own, so that a position means the same to everyone."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.request import Start
from rwkv_jax.errors import UsageError
from rwkv_jax.model.forward import head
from rwkv_jax.model.hooks import STATE
from rwkv_jax.model.logprobs import judge_targets
from rwkv_jax.model.patching import Patch
from rwkv_jax.model.state import State, init_state
from rwkv_jax.model.texts import NO_IDS, one_or_many
from rwkv_jax.ops.span import Span
from rwkv_jax.tasks.borrowed import Borrowed
from rwkv_jax.tasks.inspect.lens import Lens, read_lens
from rwkv_jax.tasks.inspect.patches import whole_text_hooks
from rwkv_jax.tasks.inspect.results import Trace
from rwkv_jax.tasks.inspect.tracing import Names, Pass, check_positions, find_names, last_norm
from rwkv_jax.tasks.prompts import Prompt, Reader
from rwkv_jax.tasks.score.documents import Encoder, Origin
from rwkv_jax.tasks.score.passages import Passage, Passages
from rwkv_jax.tasks.score.scores import Scores, with_passages
from rwkv_jax.text.labels import token_labels

_SHORTEST, _LONGEST_STEP = 64, 512


def one_prompt(reader: Reader, text: Any, after: Any, start_token: bool) -> Prompt:
    texts, is_one = one_or_many("text", text)
    if not is_one:
        raise UsageError(f"Expected one text, and found a list of {len(texts)}. `lm.trace_iter` takes many.")
    prompt = reader.prompt(texts[0], reader.snapshots.origin(after), start_token)
    if not len(prompt.ids):
        raise UsageError("There are no tokens to trace. Give text, or the start token.")
    return prompt


def trace_text(
    reader: Reader,
    prompt: Prompt,
    names: Names,
    patches: Mapping[str, Patch] | None = None,
    at: Any = -1,
    max_bytes: float | None = None,
) -> Trace:
    model, length = reader.model, len(prompt.ids)
    hooks = {} if patches is None else whole_text_hooks(model, patches, length)
    # Padded, so that texts of like length share their programs.
    size = min(max(1 << (length - 1).bit_length(), _SHORTEST), -(-length // _LONGEST_STEP) * _LONGEST_STEP)
    ids = np.pad(prompt.ids, (0, size - length), "edge")[None]
    span, positions = Span(jnp.asarray(np.arange(size)[None] < length), None), check_positions(at, length)
    state = init_state(model, 1) if prompt.after is None else prompt.after.state
    plan = Pass(model, jnp.asarray(ids), state, span, positions, find_names(model, names), reader.mode)
    plan.check_room(max_bytes)

    values: dict[str, np.ndarray] = {}
    states = []
    with TokenBar("Tracing") as bar:
        for step in plan.run(hooks):
            values |= {name: _unpadded(name, value, length) for name, value in step.values.items()}
            states.append(jax.block_until_ready(step.state))
            bar.show(len(states) / len(model.layers), 0)
    hidden = last_norm(model.replace(layers=()), step.stream)
    end = Start(State(tuple(states)), head(model, hidden[0, length - 1]))
    return Trace(
        _values=values,
        _heads=model.config.heads,
        ids=prompt.ids,
        tokens=labels(reader, prompt),
        at=np.asarray(positions),
        scores=_scores(reader, prompt, ids, hidden, is_patched=bool(hooks)),
        snapshot=reader.snapshot(prompt, length, end),
    )


def lens_of_text(reader: Reader, prompt: Prompt, max_bytes: float | None = None) -> Lens:
    found = trace_text(reader, prompt, "layers.*.output", max_bytes=max_bytes)
    return read_lens(reader.model, reader.tokenizer, found)


def labels(reader: Reader, prompt: Prompt) -> list[str]:
    return ["<start>"] * prompt.opening + token_labels(reader.tokenizer, prompt.ids[prompt.opening :])


def _unpadded(name: str, value: Array, length: int) -> np.ndarray:
    row = np.asarray(value)[0]
    if not name.endswith(f".{STATE}"):
        row = row[:, :length, :length] if name.endswith(".attention") else row[:length]
    return row.astype(np.float32)


def _scores(
    reader: Reader, prompt: Prompt, ids: np.ndarray, hidden: Float[Array, "1 T D"], is_patched: bool
) -> Scores:
    judged = judge_targets(reader.model, hidden, np.roll(ids, -1))
    logprobs, greedy = (np.array(x)[0, : len(prompt.ids) - 1] for x in judged[:2])
    encoder = Encoder(reader.tokenizer, reader.model.config, bool(prompt.opening))
    after, text = prompt.after, encoder.text(prompt.ids[prompt.opening :])
    if after is not None and after.logits is not None:
        own, is_greedy = Origin(after.state, after.logits).score(text.ids[0])
        logprobs, greedy = np.insert(logprobs, 0, own), np.insert(greedy, 0, is_greedy)
    totals = logprobs.sum(dtype=np.float64), len(logprobs), text.n_bytes, greedy.all()
    scores = Scores(*(np.array([total]) for total in totals), [logprobs])  # type: ignore[call-arg, arg-type]
    # The alternatives are found by reading the text again, which would miss this call's patches.
    model = Borrowed(None) if is_patched else reader.borrowed_model
    return with_passages(scores, Passages(model, encoder, [Passage(text, NO_IDS, after)]))

"""Scoring texts that are held in memory. Everything is checked before anything reaches the device."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax

from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.tuning import Tuning
from rwkv_jax.errors import UsageError
from rwkv_jax.model.patching import all_hooks
from rwkv_jax.model.texts import NO_IDS, Ids, is_iterable, naming, one_or_many
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.borrowed import Borrowed
from rwkv_jax.tasks.prompts import Reader, each_named
from rwkv_jax.tasks.running import finish, warn_of_failures
from rwkv_jax.tasks.score.documents import Document, Encoder, Origin, Text
from rwkv_jax.tasks.score.passages import Passage, Passages
from rwkv_jax.tasks.score.scores import Scores, scores_of

_AT_ONCE = 256


def score_texts(
    reader: Reader, encoder: Encoder, texts: list[Any], contexts: Any, after: Any, tuning: Tuning
) -> Scores:
    encoded, count = _encoded(encoder, texts), len(texts)
    each = encoded, _contexts(encoder, contexts, count), reader.snapshots.origins(after, count)
    return _score(reader, encoder, [list(map(Passage, *each))], "Text", tuning)[0]


def score_choices(reader: Reader, encoder: Encoder, contexts: Any, choices: Any, after: Any) -> Any:
    contexts, is_one = one_or_many("contexts", contexts)
    count = len(contexts)
    each = _choices(encoder, choices, count), _ids(encoder, contexts), reader.snapshots.origins(after, count)
    groups = [
        [Passage(text, ids, origin) for text in texts] for texts, ids, origin in zip(*each, strict=True)
    ]
    results = _score(reader, encoder, groups, "Choice")
    return results[0] if is_one else results


def _score(
    reader: Reader, encoder: Encoder, groups: list[list[Passage]], noun: str, tuning: Tuning | None = None
) -> list[Scores]:
    """Scores for each group. Rows that have the same context after the same snapshot share its reading."""
    rows = list(itertools.chain(*groups))
    alike: dict[tuple[bytes, Snapshot | None, int], list[int]] = {}
    is_by_text = any(hooks.is_by_text for hooks in all_hooks(reader.model))  # Then nothing is shared.
    for index, row in enumerate(rows):
        alike.setdefault((row.context.tobytes(), row.after, index * is_by_text), []).append(index)
    for context, after, _ in alike:
        if after and not context and isinstance(after.logits, jax.Array):
            after.logits.copy_to_host_async()  # They score a first token, and each wait would add up.
    origin, documents = functools.cache(Origin.of), dict[int, Document]()

    def make() -> Iterator[Document]:
        """As the engine asks for them, so that the device need not wait for them all."""
        for (context, after, owner), indices in alike.items():
            size = len(indices) if context else _AT_ONCE
            for some in (indices[first : first + size] for first in range(0, len(indices), size)):
                with naming(noun, max(some, key=lambda index: len(rows[index].text.ids))):
                    made = encoder.documents(
                        [rows[i].text for i in some], rows[some[0]].context, origin(after)
                    )
                made[0].owner = owner
                documents.update(zip(some, made, strict=True))
                yield from made

    source = (
        iter(list(make())) if encoder.config.hybrid else make()
    )  # A hybrid refuses what it has no room for.
    total = sum(len(context) // 4 for context, *_ in alike) + sum(len(row.text.ids) for row in rows)
    finish(Engine(reader.replicas, source, tuning=tuning), "Scoring", total)
    scored = [documents[index] for index in range(len(rows))]
    warn_of_failures([not document.error for document in scored])
    model, rest = Borrowed(None) if is_by_text else reader.borrowed_model, iter(scored)
    return [
        scores_of([next(rest) for _ in group], encoder.alternatives, Passages(model, encoder, group))
        for group in groups
    ]


def _encoded(encoder: Encoder, texts: list[Any]) -> list[Text]:
    return list(each_named("Text", encoder.text, texts))


def _ids(encoder: Encoder, contexts: list[Any]) -> list[Ids]:
    return list(each_named("Text", lambda each: NO_IDS if each is None else encoder.ids(each), contexts))


def _contexts(encoder: Encoder, contexts: Any, count: int) -> list[Ids]:
    contexts, is_one = ([], True) if contexts is None else one_or_many("contexts", contexts)
    if is_one or not contexts:  # An empty list is also a context of no ids.
        return [encoder.ids(contexts[0]) if contexts else NO_IDS] * count
    if len(contexts) != count:
        raise UsageError(f"There are {len(contexts)} contexts for {count} texts; give one, or one a text.")
    return _ids(encoder, contexts)


def _choices(encoder: Encoder, choices: Any, count: int) -> list[list[Text]]:
    """`choices` is a list of texts for every context, or a list of such lists."""
    items, _ = one_or_many("choices", choices)
    if not any(
        not isinstance(item, str) and is_iterable(item) and any(map(is_iterable, item)) for item in items
    ):
        return [_encoded(encoder, items)] * count
    if len(items) != count:
        raise UsageError(
            f"There are {len(items)} lists of choices for {count} contexts; give one, or one a context."
        )
    return list(each_named("Context", lambda own: _encoded(encoder, one_or_many("choices", own)[0]), items))

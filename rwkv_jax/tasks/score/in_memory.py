"""Scoring texts that are held in memory. Everything is checked before anything reaches the device."""

import functools
import itertools
from typing import Any, NamedTuple

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import UsageError
from rwkv_jax.model.patching import all_hooks
from rwkv_jax.model.texts import NO_IDS, Ids, is_iterable, naming, one_or_many
from rwkv_jax.snapshots.factory import SnapshotFactory
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.prompts import warn_of_failures
from rwkv_jax.tasks.score.documents import Document, Encoder, Origin, Text
from rwkv_jax.tasks.score.passages import Passage, Passages
from rwkv_jax.tasks.score.scorer import Scorer
from rwkv_jax.tasks.score.scores import Scores, scores_of, with_passages


def score_texts(
    scorer: Scorer, encoder: Encoder, snapshots: SnapshotFactory, texts: Any, contexts: Any, after: Any
) -> Scores:
    texts = _encoded(encoder, one_or_many("texts", texts)[0])
    count = len(texts)
    rows = list(map(_Row, texts, _contexts(encoder, contexts, count), snapshots.origins(after, count)))
    return _score(scorer, encoder, snapshots, [rows], "Text")[0]


def score_choices(
    scorer: Scorer, encoder: Encoder, snapshots: SnapshotFactory, contexts: Any, choices: Any, after: Any
) -> Scores | list[Scores]:
    contexts, is_one = one_or_many("contexts", contexts)
    each = (
        _choices(encoder, choices, len(contexts)),
        _ids(encoder, contexts),
        snapshots.origins(after, len(contexts)),
    )
    groups = [[_Row(text, ids, origin) for text in texts] for texts, ids, origin in zip(*each, strict=True)]
    results = _score(scorer, encoder, snapshots, groups, "Choice")
    return results[0] if is_one else results


class _Row(NamedTuple):
    text: Text
    context: Ids
    after: Snapshot | None


def _score(
    scorer: Scorer, encoder: Encoder, snapshots: SnapshotFactory, groups: list[list[_Row]], noun: str
) -> list[Scores]:
    """Scores for each group. Rows that have the same context after the same snapshot share its reading."""
    rows = list(itertools.chain(*groups))
    alike: dict[tuple[bytes, Snapshot | None, int], list[int]] = {}
    is_by_text = any(hooks.is_by_text for hooks in all_hooks(snapshots.model))  # Then nothing is shared.
    for index, row in enumerate(rows):
        alike.setdefault((row.context.tobytes(), row.after, index * is_by_text), []).append(index)
    origin, documents = functools.cache(Origin.of), dict[int, Document]()
    for (_, after, owner), indices in alike.items():
        with naming(noun, max(indices, key=lambda index: len(rows[index].text.ids))):
            made = encoder.documents([rows[i].text for i in indices], rows[indices[0]].context, origin(after))
        made[0].owner = owner
        documents.update(zip(indices, made, strict=True))
    total = sum(len(context) // 4 for context, *_ in alike) + sum(len(row.text.ids) for row in rows)
    with TokenBar("Scoring") as bar:
        for _ in scorer.run(documents.values()):
            bar.show(scorer.read / max(total, 1), scorer.read)
    scored = [documents[index] for index in range(len(rows))]
    warn_of_failures([not document.error for document in scored])
    shown, rest = (
        Passages.of(None if is_by_text else snapshots.model, snapshots.tokenizer, encoder.start_token),
        iter(scored),
    )
    return [
        with_passages(
            scores_of(list(itertools.islice(rest, len(group))), encoder.alternatives),
            shown.holding(Passage(row.text.ids, row.context, row.after) for row in group),
        )
        for group in groups
    ]


def _encoded(encoder: Encoder, texts: list[Any]) -> list[Text]:
    encoded = []
    for index, text in enumerate(texts):
        with naming("Text", index):
            encoded.append(encoder.text(text))
    return encoded


def _contexts(encoder: Encoder, contexts: Any, count: int) -> list[Ids]:
    contexts, is_one = ([], True) if contexts is None else one_or_many("contexts", contexts)
    if is_one or not contexts:  # An empty list is also a context of no ids.
        return [encoder.ids(contexts[0]) if contexts else NO_IDS] * count
    if len(contexts) != count:
        raise UsageError(f"There are {len(contexts)} contexts for {count} texts; give one, or one a text.")
    return _ids(encoder, contexts)


def _ids(encoder: Encoder, contexts: list[Any]) -> list[Ids]:
    encoded = []
    for index, context in enumerate(contexts):
        with naming("Text", index):
            encoded.append(NO_IDS if context is None else encoder.ids(context))
    return encoded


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
    groups = []
    for index, item in enumerate(items):
        with naming("Context", index):
            groups.append(_encoded(encoder, one_or_many("choices", item)[0]))
    return groups

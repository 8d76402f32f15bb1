"""Scoring texts that are held in memory. Everything is checked before anything reaches the device."""

from collections.abc import Iterable, Iterator
from typing import Any

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.reading import Reader
from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import NO_IDS, Ids, is_iterable, naming, one_or_many
from rwkv_jax.snapshots.factory import SnapshotFactory
from rwkv_jax.tasks.score.documents import Document, Encoder, Start, Text
from rwkv_jax.tasks.score.passages import Passage, Passages
from rwkv_jax.tasks.score.scorer import Scorer
from rwkv_jax.tasks.score.scores import Scores, scores_of, with_passages


def score_texts(
    scorer: Scorer, encoder: Encoder, snapshots: SnapshotFactory, texts: Any, contexts: Any, after: Any
) -> Scores:
    texts = _encoded(encoder, one_or_many("texts", texts)[0])
    count = len(texts)
    rows = list(zip(texts, _contexts(encoder, contexts, count), snapshots.origins(after, count), strict=True))
    documents, start = [], None
    for index, (text, context, origin) in enumerate(rows):
        if origin is not None and (start is None or start.state is not origin.state):
            start = Start(origin.state, origin.logits)
        with naming("Text", index):
            documents.append(encoder.document(text, context, start if origin else None))
    scores = scores_of(_score(scorer, documents, sum(document.length for document in documents)))
    shown = Passages.of(snapshots.model, snapshots.tokenizer, encoder.start_token)
    return with_passages(scores, shown.holding(Passage(text.ids, ids, origin) for text, ids, origin in rows))


def score_choices(
    scorer: Scorer, encoder: Encoder, reader: Reader, contexts: Any, choices: Any, after: Any
) -> Scores | list[Scores]:
    contexts, is_one = one_or_many("contexts", contexts)
    groups = _choices(encoder, choices, len(contexts))
    prompts = reader.prompts(contexts, after, encoder.start_token)

    def documents() -> Iterator[Document]:
        for at in reader.stream(prompts):
            if at.due:
                start = Start(at.state, at.logits)
                yield from (encoder.document(text, NO_IDS, start) for text in groups[at.row])

    scored = iter(_score(scorer, documents(), sum(len(text.ids) for group in groups for text in group)))
    results = [scores_of([next(scored) for _ in group]) for group in groups]
    shown = Passages.of(reader.model, reader.tokenizer, encoder.start_token)
    for scores, group, (ids, opening, origin, _) in zip(results, groups, prompts, strict=True):
        with_passages(scores, shown.holding(Passage(text.ids, ids[opening:], origin) for text in group))
    return results[0] if is_one else results


def _score(scorer: Scorer, documents: Iterable[Document], total: int) -> list[Document]:
    scored = []
    with TokenBar("Scoring") as bar:
        for complete in scorer.run(documents):
            scored += complete
            bar.show(scorer.read / max(total, 1), scorer.read)
    return scored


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

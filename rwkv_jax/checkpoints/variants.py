"""Files of models whose parts were changed. The file names the changes, and the user supplies their code."""

import json

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.errors import CheckpointError
from rwkv_jax.model.variants import Changes, in_words

VARIANT_KEY = "rwkv_jax.variant"


def variant_metadata(changes: Changes) -> dict[str, str]:
    return {VARIANT_KEY: json.dumps(changes)} if changes else {}


def check_variant(container: Container, offered: Changes | None) -> None:
    """`offered` are the changes of the model that was given as `like`, if one was."""
    stored = _stored(container)
    if offered is None and stored:
        raise CheckpointError(
            f"it is no stock model: it has {in_words(stored)}. Build a model with those parts in Python, "
            "and pass it to `load` or `load_model` as `like`."
        )
    if offered is not None and offered != stored:
        theirs = {path: part for path, part in stored.items() if offered.get(path) != part}
        ours = {path: part for path, part in offered.items() if stored.get(path) != part}
        raise CheckpointError(f"it has {in_words(theirs)}, where `like` has {in_words(ours)}.")


def _stored(container: Container) -> Changes:
    try:
        return {
            path: str(part) for path, part in json.loads(container.metadata.get(VARIANT_KEY, "{}")).items()
        }
    except (AttributeError, ValueError, RecursionError):
        raise CheckpointError("its record of changed parts is damaged. Save the model again.") from None

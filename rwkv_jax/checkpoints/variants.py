"""Files of models whose parts were changed. The file names the changes, and the user supplies their code."""

import json
import math

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts.hybrid import HYBRID_KEY
from rwkv_jax.checkpoints.layouts.shapes import count_layers
from rwkv_jax.errors import CheckpointError
from rwkv_jax.model.architectures import architectures
from rwkv_jax.model.config import Config
from rwkv_jax.model.layers import GROUP_EPSILON
from rwkv_jax.model.model import Model, stock_config
from rwkv_jax.model.variants import Changes, in_words

VARIANT_KEY, CONFIG_KEY = "rwkv_jax.variant", "rwkv_jax.config"


def variant_metadata(changes: Changes, config: Config) -> dict[str, str]:
    """A registered architecture's file also has its config, from which the registration rebuilds it."""
    own = {} if stock_config(config) is config else {CONFIG_KEY: json.dumps(vars(config), default=int)}
    return {VARIANT_KEY: json.dumps(changes), **own} if changes else {}


def epsilon_metadata(epsilon: float, layers: int) -> dict[str, str]:
    """The record of an RWKV-7 whose group norms all have this epsilon."""
    changes = {f"layers.{index}.att.epsilon": repr(epsilon) for index in range(layers)}
    return {} if epsilon == GROUP_EPSILON else {VARIANT_KEY: json.dumps(changes)}


def stored_epsilon(container: Container) -> float | None:
    """That epsilon, if it is the file's only change. It is the one change that needs no code."""
    stored, layers = _stored(container), count_layers(container.tensors)
    try:
        epsilon = float(stored.get("layers.0.att.epsilon", "nan"))
    except ValueError:
        return None
    is_plain = CONFIG_KEY not in container.metadata and HYBRID_KEY not in container.metadata
    is_all = stored == json.loads(epsilon_metadata(epsilon, layers).get(VARIANT_KEY, "null"))
    is_rwkv7 = "blocks.0.att.r_k" in container.tensors
    return epsilon if is_plain and is_all and is_rwkv7 and 0 < epsilon < math.inf else None


def with_stored_epsilon(model: Model, container: Container) -> Model:
    if (epsilon := stored_epsilon(container)) is None:
        return model
    return model.replace(layers=tuple(x.replace(att=x.att.replace(epsilon=epsilon)) for x in model.layers))


def registered_config(container: Container) -> Config | None:
    """The config in the file, if it has one. Its architecture must be registered."""
    if CONFIG_KEY not in container.metadata:
        return None
    try:
        fields = json.loads(container.metadata[CONFIG_KEY])
        if fields["architecture"] not in architectures():
            raise CheckpointError(
                f"it is of the architecture {fields['architecture']!r:.80}, "
                f"with {in_words(_stored(container))}. Import the module that registers it first."
            )
        # With layers added or dropped since, it is another model than the registration makes.
        return Config(**fields) if fields["layers"] == count_layers(container.tensors) else None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CheckpointError("its config is damaged. Save the model again.") from None


def check_variant(container: Container, offered: Changes | None) -> None:
    """`offered` are the changes of the model that was given as `like`, if one was."""
    stored = _stored(container)
    if offered is None and stored and stored_epsilon(container) is None:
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

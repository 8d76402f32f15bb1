"""Qwen2 and its hybrids with RWKV-7 (ARWKV), whose settings are in config.json or in the file's metadata.

They have no official layout, so they get names in its style, and their settings go into the metadata.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts.settings import configured, require
from rwkv_jax.checkpoints.layouts.shapes import Tensors, collected, count_layers
from rwkv_jax.errors import CheckpointError
from rwkv_jax.model.config import Hybrid

HYBRID_KEY = "rwkv_jax.hybrid"

_QWEN_START, _QWEN_END = 151643, 151645
_USUAL_WIDTH = 1536  # That of the model which rfa.c's defaults describe.
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "output"}
_RENAMES = {
    r"^model\.embed_tokens\.": "emb.",
    r"^model\.norm\.": "ln_out.",
    r"^lm_head\.": "head.",
    r"^model\.layers\.": "blocks.",
    r"\.input_layernorm\.": ".ln1.",
    r"\.post_attention_layernorm\.": ".ln2.",
    r"\.mlp\.gate_proj\.": ".ffn.gate.",
    r"\.mlp\.up_proj\.": ".ffn.key.",
    r"\.mlp\.down_proj\.": ".ffn.value.",
    r"\.self_attn\.time_mixer\.": ".att.",
    **{rf"\.self_attn\.{q}_proj\.weight": f".att.{word}.weight" for q, word in _PROJECTIONS.items()},
    **{rf"\.self_attn\.{q}_proj\.bias": f".att.{word}_bias" for q, word in _PROJECTIONS.items()},
}
# Other families have the same tensors and other arithmetic.
_PLAIN = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "rope_interleaved": False,
    "wkv_version": 7,
    "partial_rotary_factor": 1.0,
}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Ids = Annotated[
    list[NonNegativeInt], BeforeValidator(lambda x: x if isinstance(x, list) else [x]), Field(min_length=1)
]
Kinds = list[Literal["rwkv", "qwen"]]


class _Stated(BaseModel):
    """The defaults are rfa.c's. Other sizes come from the tensors."""

    model_type: Literal["rwkv_hybrid", "qwen2", "llama"] = "rwkv_hybrid"
    num_hidden_layers: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rope_type: Literal["default"] = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive = 1e6
    rms_norm_eps: Positive = 1e-6
    head_size_divisor: Positive = 8
    wkv_layers: list[int] | Literal["all"] | None = None
    block_types: Json[Kinds] | Kinds | None = None
    wkv_has_gate: bool | None = None
    wkv_has_group_norm: bool | None = None
    tie_word_embeddings: bool = True
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: Ids | None = None


def matches(container: Container) -> bool:
    return "model.embed_tokens.weight" in container.tensors


def to_official(container: Container) -> Container:
    stated = _stated(container)
    tensors = collected((renamed(name), tensor) for name, tensor in container.tensors.items())
    tensors = configured(tensors, stated.model_dump())
    hybrid = _settings(stated, tensors)
    mixers = [index for index in range(count_layers(tensors)) if index not in hybrid.attention]
    unread = [r".*\.rotary_emb\.inv_freq", *(rf"blocks\.{first}\.att\.v[012]" for first in mixers[:1])]
    unread += [] if hybrid.gate else [r".*\.att\.(x_g|g1|g2)"]
    unread += [] if hybrid.group_norm else [r".*\.att\.ln_x\.\w+"]
    kept = {name: tensor for name, tensor in tensors.items() if not re.fullmatch("|".join(unread), name)}
    return dataclasses.replace(container, tensors=kept, metadata=container.metadata | hybrid_metadata(hybrid))


def hybrid_metadata(hybrid: Hybrid | None) -> dict[str, str]:
    """The cache's options are those of one run, and are left out."""
    if hybrid is None:
        return {}
    fields = dataclasses.asdict(hybrid)
    return {
        HYBRID_KEY: json.dumps({key: fields[key] for key in fields if key not in ("cache_size", "overflow")})
    }


def stored_hybrid(metadata: Mapping[str, str]) -> Hybrid | None:
    if HYBRID_KEY not in metadata:
        return None
    try:
        return TypeAdapter(Hybrid).validate_json(metadata[HYBRID_KEY])
    except ValidationError as error:
        raise CheckpointError(f"its hybrid settings are wrong: {error.errors()[0]['msg']}") from None


def renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _stated(container: Container) -> _Stated:
    settings: dict[str, Any] = dict(container.settings)
    require(settings, "config.json", _PLAIN)
    if settings.get("model_type") in ("qwen2", "llama"):
        settings.setdefault("rope_theta", 1e4)  # The default of transformers.
    for key in ("rope_parameters", "rope_scaling", "generation_config"):
        if isinstance(nested := settings.get(key), dict):
            settings |= {name: value for name, value in nested.items() if value is not None}
    try:
        return _Stated.model_validate(
            {k: v for k, v in (container.metadata | settings).items() if v is not None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise CheckpointError(
            f"its setting {first['loc'][0]} is {first['input']!r:.60}, which cannot be run. {first['msg']}."
        ) from None


def _settings(stated: _Stated, tensors: Tensors) -> Hybrid:
    def has(suffix: str, said: bool | None = None) -> bool:
        return any(name.endswith(suffix) for name in tensors) if said is None else said

    def rows(name: str) -> int:
        return (*tensors[name].shape, 0)[0] if name in tensors else 0

    attention = _attention_layers(stated, tensors)
    if (
        attention
        and not (stated.head_dim or stated.num_attention_heads)
        and rows("ln_out.weight") != _USUAL_WIDTH
    ):
        raise CheckpointError(
            "nothing states the size of its attention heads. Put its config.json beside it."
        )
    query_heads = key_heads = 1
    size = 2
    if attention:
        queries, keys = (rows(f"blocks.{attention[0]}.att.{part}.weight") for part in ("query", "key"))
        size = stated.head_dim or max(queries // (stated.num_attention_heads or 12), 1)
        query_heads, key_heads = queries // size, keys // size
    is_qwen = rows("emb.weight") > _QWEN_END
    ends = stated.eos_token_id or [_QWEN_END if is_qwen else 0]
    usual_start = _QWEN_START if is_qwen else ends[0]
    try:
        return Hybrid(
            attention=attention,
            query_heads=query_heads,
            key_heads=key_heads,
            head_size=size,
            bias=has(".query_bias"),
            rope_theta=stated.rope_theta,
            epsilon=stated.rms_norm_eps,
            gate=has(".att.g1", stated.wkv_has_gate),
            group_norm=has(".att.ln_x.weight", stated.wkv_has_group_norm),
            group_epsilon=1e-5 * stated.head_size_divisor**2,
            start_id=usual_start if stated.bos_token_id is None else stated.bos_token_id,
            end_ids=tuple(ends),
        )
    except ValueError as error:
        raise CheckpointError(f"{error} Check num_attention_heads and head_dim in its config.json.") from None


def _attention_layers(stated: _Stated, tensors: Tensors) -> tuple[int, ...]:
    layers = range(count_layers(tensors))
    found = tuple(index for index in layers if f"blocks.{index}.att.query.weight" in tensors)
    said = found
    if stated.block_types is not None:
        said = tuple(index for index, kind in enumerate(stated.block_types) if kind == "qwen")
    elif isinstance(stated.wkv_layers, list):
        said = tuple(index for index in layers if index not in stated.wkv_layers)
    if said != found:
        raise CheckpointError(
            f"its settings put attention in the layers {list(said)}, and its tensors in {list(found)}."
        )
    return found

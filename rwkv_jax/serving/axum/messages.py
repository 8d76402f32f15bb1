"""What a client may send. As in axum, keys that are not known are ignored."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rwkv_jax.serving.axum.components import Component, Count, Data
from rwkv_jax.serving.axum.pipeline import MOST_TRANSFORMERS, Choice
from rwkv_jax.serving.names import Name

Text = str | list[str | int]
Chain = Annotated[list[Component], Field(max_length=MOST_TRANSFORMERS)]
Names = Annotated[list[Name], Field(min_length=1, max_length=1024)]


class Request(Data):
    echo_id: str
    command: str
    data: Any = None


class CreateState(Data):
    id: Name
    dump_id: Name | None = None


class Copy(Data):
    source: Name
    destination: Name


class UpdateState(Data):
    states: Names
    tokens: str | list[Text]
    probs_dist: list[int] | None = None


class DumpState(Data):
    state_id: Name
    dump_id: Name


class CreatePipeline(Data):
    id: Name
    transformers: Annotated[list[Chain], Field(min_length=1, max_length=1024)]
    sampler: Component
    terminal: Component
    normalizer: Component | None = None
    initial_prompt: str | list[Text] | None = None


class Place(Data):
    state_index: Count
    transformer_index: Count


class ReplaceTransformer(Component, Place):
    modification: Literal["replace_transformer"]


class DeleteTransformer(Place):
    modification: Literal["delete_transformer"]


class ReplacePart(Component):
    modification: Literal["replace_sampler", "replace_terminal"]


Modification = Annotated[
    ReplaceTransformer | DeleteTransformer | ReplacePart, Field(discriminator="modification")
]


class ModifyPipeline(Data):
    id: Name
    modifications: Annotated[list[Modification], Field(max_length=1024)]


class Infer(Data):
    states: Names
    tokens: str | list[Text]
    pipeline: Name
    update_prompt: bool | Choice | None = None
    reset_on_exhaustion: bool | Choice | None = None
    timeout: Annotated[int, Field(ge=0, le=2**53)] | None = None

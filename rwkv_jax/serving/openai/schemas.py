"""What a client may send. Keys that are not known are ignored, and null means the default."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rwkv_jax.engine.request import MOST_ALTERNATIVES
from rwkv_jax.serving.names import Name

MOST_CHOICES, MOST_TEXTS, MOST_GRAMMAR_CHARACTERS = 256, 2048, 2**18

Texts = str | list[str] | list[int] | list[list[int]]
Stop = Annotated[str, Field(max_length=256)]
Top = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
After = Annotated[Name | None, Field(description="The id of a named state to go on from.")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generating(Body):
    model: str | None = Field(None, description="Any name: there is one model.")
    max_tokens: Annotated[int, Field(ge=0)] = 16
    temperature: float = Field(1, description="0 is greedy.")
    top_p: float = 1
    top_k: int = Field(0, description="0 or -1 keeps all tokens.")
    typical_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    penalty_decay: float = Field(1, description="Multiplies the penalties' counts after each token.")
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = []
    end_ids: list[int] | None = Field(None, description="Ids that end the text. [] never ends it.")
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    grammar: str | None = Field(None, description="A Lark or GBNF grammar that the text must follow.")
    start_token: bool = Field(True, description="Read the start token first, unless a state has read it.")
    state: After = None
    save_state: Name | None = Field(None, description="Keep the state at the end under this id, new or not.")

    @field_validator("top_k")
    @classmethod
    def _all_as_in_vllm(cls, top_k: int) -> int:
        return 0 if top_k == -1 else top_k

    @property
    def stops(self) -> list[str]:
        """Clients send an empty string for none."""
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class Completion(Generating):
    prompt: Texts = ""
    echo: bool = False
    logprobs: Top | None = None
    suffix: Literal[""] = Field("", description="Not supported.")
    best_of: int | None = Field(None, description="Only `n` is supported.")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_in_chats(cls, given: Any) -> Any:
        return (0 if given else None) if isinstance(given, bool) else given


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] = ""

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


Template = Annotated[str | None, Field(description="world, g1, g1-think or raven. It follows the model.")]


class Chat(Generating):
    messages: list[Message]
    max_tokens: Annotated[int, Field(ge=0)] = 1024
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    template: Template = None
    tools: list[Any] = Field([], description="Not supported.")
    functions: list[Any] = Field([], description="Not supported.")


class Embeddings(Body):
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's width is supported.")
    layer: int = -1
    pool: Literal["last", "mean"] = "last"
    normalize: bool = Field(True, description="Scale each vector to length 1, as OpenAI does.")


class Score(Body):
    input: Texts
    context: str | list[int] = Field("", description="Read before each text, and not scored.")
    state: After = None
    start_token: bool = True


class NewState(Body):
    id: Name | None = Field(None, description="By default, a new random one.")
    text: str | list[int] | None = None
    messages: list[Message] | None = Field(None, description="A conversation to read, in place of `text`.")
    template: Template = None
    state: After = None
    start_token: bool = True


class Fork(Body):
    id: Name | None = Field(None, description="The copy's id. By default, a new random one.")

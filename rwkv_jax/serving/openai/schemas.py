"""What a client may send. Keys that are not known are ignored, and null means the default."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from rwkv_jax.engine.request import MOST_ALTERNATIVES
from rwkv_jax.serving.names import Name

MOST_CHOICES, MOST_TEXTS = 256, 2048
# A thought's budget of tokens at each `reasoning_effort`. Any higher effort has none.
EFFORTS = {"none": 0, "minimal": 64, "low": 256, "medium": 1024}

# What other servers' clients send for "none", beyond null. llama.cpp's random seed is -1 as a uint32.
_NONE: dict[str, tuple[Any, ...]] = {
    "seed": (-1, 2**32 - 1),
    **dict.fromkeys(("top_k", "top_logprobs", "logprobs", "thinking_budget", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), (-1,)),
    **dict.fromkeys(
        (
            *("grammar", "response_format", "logit_bias", "stop", "stream_options", "template", "tools"),
            *("tool_choice", "tool_calls", "state", "save_state", "previous_response_id", "reasoning_effort"),
        ),
        ("", [], {}),
    ),
}

Texts = str | list[str] | list[int] | list[list[int]]
Stop = Annotated[str, Field(max_length=256)]
Top = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
After = Annotated[Name | None, Field(description="The id of a named state to go on from.")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: x for key, x in given.items() if x is not None and x not in _NONE.get(key, ())}


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Drawing(Body):
    model: str | None = Field(None, description="Any name: there is one model.")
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
    seed: int | None = Field(None, description="-1 is random.")
    stream: bool = False
    grammar: str | None = Field(None, description="A Lark or GBNF grammar that the text must follow.")
    start_token: bool = Field(True, description="Read the start token first, unless a state has read it.")
    state: After = None


class Generating(Drawing):
    max_tokens: Annotated[int, Field(ge=0)] = 16
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    save_state: Name | None = Field(None, description="Keep the state at the end under this id, new or not.")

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
    type: Literal["text", "input_text", "output_text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        content = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude={"content"}, exclude_none=True) | {"role": role, "content": content}


Template = Annotated[str | None, Field(description="world, g1, g1-think or raven. It follows the model.")]
Tools = Annotated[list[dict[str, Any]], Field(description="Functions that the model may call.")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Chatting(Body):
    template: Template = None
    tools: Tools = []
    tool_choice: str | dict[str, Any] = Field("auto", description="auto, none, required, or a function.")
    parallel_tool_calls: bool = True
    think: bool | None = Field(None, description="Whether to think first, if the model can.")
    thinking_budget: Annotated[int, Field(ge=0)] | None = Field(
        None,
        validation_alias=AliasChoices("thinking_budget", "thinking_token_budget"),
        description="The most tokens that a thought may take.",
    )


class TemplateOptions(Body):
    enable_thinking: bool | None = None


class Chat(Generating, Chatting):
    messages: list[Message]
    max_tokens: Annotated[int, Field(ge=0)] = 1024
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    functions: list[Any] = Field([], description="Not supported. Use `tools`.")

    @property
    def thinking(self) -> tuple[bool | None, int | None]:
        """Whether to think, and for how many tokens, from all the ways in which clients say so."""
        effort = self.reasoning_effort
        said = self.think, self.chat_template_kwargs.enable_thinking, effort and effort != "none"
        budget = EFFORTS.get(effort or "") if self.thinking_budget is None else self.thinking_budget
        return next((each for each in said if each is not None), None), budget


class Item(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: Any = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Any = ""


class Reasoning(Body):
    effort: Effort | None = None


class TextOptions(Body):
    format: dict[str, Any] | None = None


class Respond(Drawing, Chatting):
    input: str | list[Item]
    instructions: str | None = None
    previous_response_id: Name | None = Field(None, description="Go on from the state after that response.")
    store: bool = Field(True, description="Keep the state after this response.")
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = {}
    background: Literal[False] = Field(False, description="Not supported.")
    conversation: None = Field(None, description="Not supported. Use `previous_response_id`.")


class Tokenize(Body):
    prompt: str
    add_special_tokens: bool = Field(False, description="Put the start token first.")


class Detokenize(Body):
    tokens: list[int]


class Embeddings(Body):
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's width is supported.")
    layer: int = -1
    pool: Literal["last", "mean"] = "last"
    own_token_ids: bool = Field(False, description="Says that any ids in `input` are this model's.")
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
    tools: Tools = []
    state: After = None
    start_token: bool = True


class Fork(Body):
    id: Name | None = Field(None, description="The copy's id. By default, a new random one.")


class Undelete(Body):
    id: Name

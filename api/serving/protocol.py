"""What a request may hold. Whatever else it holds is refused by name."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import from_json

from ..configuration.configuration_common import Json

StopString = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
MOST_LOGPROBS = 20


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool | None = False
    include_obfuscation: Literal[False] | None = None


class JsonSchema(BaseModel):
    schema_: Json = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Request(Strict):
    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    n: Literal[1] | None = None
    # These change no answer.
    user: str | None = None
    metadata: Json | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    modalities: list[Literal["text"]] | None = None

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def alternatives(self) -> int | None:
        """How many log-probabilities are wanted beside the token's own, if that is."""
        raise NotImplementedError

    def answer_schema(self) -> Json | None:
        wanted = self.response_format
        if wanted is None or wanted.type != "json_schema":
            return {"type": "object"} if wanted and wanted.type == "json_object" else None
        if wanted.json_schema is None:
            raise Refusal(400, "response_format has no json_schema", "response_format")
        return wanted.json_schema.schema_


class TextRequest(Request):
    prompt: str | list[int]
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, given: object) -> object:
        if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
            return given
        if len(given) > 1:
            raise ValueError("send one prompt in each request; requests are batched")
        return given[0]

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    """Clients send back whole answers, so other keys are let be."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def for_template(self) -> Json:
        message = self.model_dump(exclude_none=True)
        parts = self.content or ""
        message["content"] = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
        message["role"] = "system" if self.role == "developer" else self.role
        for call in message.get("tool_calls", ()):
            call["type"], function = "function", call["function"]
            if isinstance(function["arguments"], str):
                try:
                    function["arguments"] = from_json(function["arguments"] or "{}")
                except ValueError:
                    reason = f"the arguments of a call to {function['name']} are not JSON"
                    raise Refusal(400, reason, "messages") from None
        return message


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class TemplateOptions(Strict):
    enable_thinking: bool | None = None


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateOptions | None = None

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else self.top_logprobs

    @property
    def thinking(self) -> bool | None:
        if self.chat_template_kwargs and self.chat_template_kwargs.enable_thinking is not None:
            return self.chat_template_kwargs.enable_thinking
        return None if self.reasoning_effort is None else self.reasoning_effort != "none"

    @property
    def offered(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, Tool)

    def answer_schema(self) -> Json | None:
        if not self.must_call:
            schema = super().answer_schema()
            if schema is not None and self.offered:
                reason = 'response_format leaves no room for a call; set tool_choice to "none"'
                raise Refusal(400, reason, "response_format")
            return schema
        functions = [tool.function for tool in self.tools or ()]
        if isinstance(self.tool_choice, Tool):
            functions = [f for f in functions if f.name == self.tool_choice.function.name]
        if not functions:
            raise Refusal(
                400, "tool_choice asks for a function that is not in tools", "tool_choice"
            )
        return {"anyOf": [_call_schema(function) for function in functions]}


def _call_schema(function: Function) -> Json:
    # With an id of its own, the references within it still lead where they did.
    arguments = {
        "type": "object",
        "$id": f"urn:function:{function.name}",
        **(function.parameters or {}),
    }
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }

"""Conversations in OpenAI's chat format, as requests and recorded sessions hold them."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from hotzone.compression.conversation import (
    ContentPart,
    Conversation,
    ConversationError,
    MediaPart,
    Message,
    Role,
    TextPart,
    Tool,
    ToolCall,
)
from hotzone.compression.documents import text_of

# The aliases that fields use are no `type` statements. pydantic would refer to those by name, and `_failing_fast`
# would not reach inside them.
Json = dict[str, Any]
WireRole = Literal["system", "developer", "user", "assistant", "tool", "function"]
ROLES: dict[WireRole, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text"
_EXPECTED = {
    "string_type": "a string",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
}
_FIELD_NAME = re.compile(r"(?!(?:str|int)$)[a-z_\d]+")


EMPTY_IS_ABSENT = BeforeValidator(lambda value: value or None)
"""Some clients write what they leave out as "" or {}, and PHP and Lua write an empty object as []."""


def unsupported(advice: str, *harmless: object) -> BeforeValidator:
    """Refuses a field by name unless it is null or has a `harmless` value: by default, empty, 0 or false."""

    def check(value: object) -> object:
        if value is not None and (value not in harmless if harmless else value):
            raise ValueError(f"is not supported: {advice}")
        return value

    return BeforeValidator(check)


def _failing_fast(schema: Any) -> Any:
    """Makes each array and map stop at its first wrong item. A million errors would take gigabytes."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        _failing_fast(inner)
    return schema


class Wire(BaseModel):
    """Something that a client sends. Clients add fields of their own, and those are passed over."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> Any:
        return _failing_fast(handler(source))

    @classmethod
    def checked(cls, value: object) -> Self:
        """Raises ConversationError, which names the fields that are wrong."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise ConversationError(describe(error.errors())) from None


class Verbatim(Wire):
    """It also keeps the object as it came, with every field and in the client's order."""

    _sent: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        model = handler(value)
        model._sent = value
        return model

    @property
    def sent(self) -> Json:
        return self._sent


class CacheControl(Wire):
    ttl: str | None = None


class Markable(Wire):
    """It may carry a mark that asks for the prompt up to here to be kept."""

    cache_control: CacheControl | None = None


def cache_marks(items: Iterable[Markable]) -> frozenset[int]:
    """The seconds that the items' marks ask for."""
    return frozenset(3600 if item.cache_control.ttl == "1h" else 300 for item in items if item.cache_control)


class WirePart(Markable):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "refusal"] | str | None = None
    text: str | None = None
    refusal: str | None = None

    def read(self, place: str) -> ContentPart:
        kind = self.type or "text"
        if kind != "refusal" and kind not in _TEXT_TYPES:
            return MediaPart(kind, place, text_of(kind, self.model_extra or {}))
        field, text = ("refusal", self.refusal) if kind == "refusal" else ("text", self.text)
        if text is None:
            raise ConversationError(f"{place}.{field} must be a string")
        return TextPart(text)


def as_parts(content: object) -> object:
    """Content may be null, a string, or an array in which a string stands for a part with that text."""
    if content is None or isinstance(content, str):
        return [{"text": content}] if content else []
    if not isinstance(content, list):
        raise ValueError("must be a string or an array of parts")
    return [{"text": part} if isinstance(part, str) else part for part in content]


Content = Annotated[list[WirePart], BeforeValidator(as_parts, json_schema_input_type=str | list[WirePart | str] | None)]


def read_parts(content: Sequence[WirePart], place: str) -> tuple[ContentPart, ...]:
    return tuple(part.read(f"{place}[{index}]") for index, part in enumerate(content))


class WireFunctionCall(Wire):
    name: str
    arguments: Any = None


class WireCall(Wire):
    id: str | None = None
    function: WireFunctionCall

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, value: Any) -> Any:
        """A custom tool takes free text. A model is shown it as a function with one argument."""
        match value:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return value | {"function": {"name": name, "arguments": {"input": text}}}
        return value

    def read(self) -> ToolCall:
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.id or "", self.function.name, text)


class WireMessage(Markable):
    role: WireRole
    content: Content = []
    reasoning_content: str | None = None
    reasoning: Any = None
    """Some providers put an object here, which holds no text for the model."""
    tool_calls: Annotated[list[WireCall] | None, EMPTY_IS_ABSENT] = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: Annotated[WireFunctionCall | None, EMPTY_IS_ABSENT] = None
    """The older form of a single call."""
    refusal: Any = None
    audio: Any = None

    def read(self, index: int) -> Message:
        parts = read_parts(self.content, f"messages[{index}].content")
        parts += (TextPart(self.refusal),) if self.refusal and isinstance(self.refusal, str) else ()
        parts += (MediaPart("audio", f"messages[{index}].audio"),) if self.audio else ()
        calls = self.tool_calls or ([WireCall(function=self.function_call)] if self.function_call else [])
        return Message(
            role=ROLES[self.role],
            parts=parts,
            reasoning=self.reasoning_content or (isinstance(self.reasoning, str) and self.reasoning) or None,
            tool_calls=tuple(call.read() for call in calls),
            tool_call_id=self.tool_call_id,
            name=self.name,
            index=index,
            cache_marks=cache_marks([self, *self.content]),
        )


class WireFunction(Wire):
    name: str
    parameters: Annotated[Json | None, EMPTY_IS_ABSENT] = None


class WireTool(Verbatim, Markable):
    custom: Annotated[Any, unsupported("declare a function, or use /v1/responses")] = None
    function: WireFunction

    def read(self) -> Tool:
        return {key: value for key, value in self.sent.items() if key != "cache_control"}


class WireConversation(Wire):
    messages: list[WireMessage]
    tools: list[WireTool] | None = None

    def conversation(self) -> Conversation:
        messages = tuple(message.read(index) for index, message in enumerate(self.messages))
        return Conversation(messages, distinct_tools(tool.read() for tool in self.tools or ()))


def distinct_tools(definitions: Iterable[Tool]) -> tuple[Tool, ...]:
    tools = tuple(definitions)
    for name, count in Counter(tool["function"]["name"] for tool in tools).items():
        if count > 1:
            raise ConversationError(f"two tools are named {name!r}")
    return tools


def read_conversation(messages: object, tools: object = None) -> Conversation:
    return WireConversation.checked({"messages": messages, "tools": tools or None}).conversation()


def describe(problems: Sequence[Mapping[str, Any]]) -> str:
    """pydantic's first few errors. It has one for each member of a union, and only the closest miss is told."""
    by_place: dict[str, Mapping[str, Any]] = {}
    for problem in problems:
        if (place := _place(problem)) not in by_place or problem["type"] == "string_type":
            by_place[place] = problem
    deepest = [
        place for place in by_place if not any(other.startswith((f"{place}.", f"{place}[")) for other in by_place)
    ]
    return "; ".join(_describe_at(place, by_place[place]) for place in deepest[:3])


def _place(problem: Mapping[str, Any]) -> str:
    """Written as in JavaScript, and without the names of our types."""
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in problem["loc"]
        if isinstance(step, int) or _FIELD_NAME.fullmatch(step)
    )
    return "".join(steps).removeprefix(".body").removeprefix(".") or "the body"


def _describe_at(place: str, problem: Mapping[str, Any]) -> str:
    match problem["type"]:
        case "literal_error":
            return f"{place} is {reprlib.repr(problem['input'])}, but must be {problem['ctx']['expected']}"
        case "value_error":
            return f"{place} {problem['ctx']['error']}"
        case kind if kind in _EXPECTED:
            return f"{place} must be {_EXPECTED[kind]}"
    return f"{place}: {problem['msg']}"


def write_message(message: Message) -> Json:
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": [write_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def write_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

"""The tools of OpenAI's Responses, of which the model sees each as a plain function."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Tag

from hotzone.compression.openai_format import EMPTY_IS_ABSENT, Json, Markable, Verbatim, Wire
from hotzone.server.api.dialects.bodies import by_type
from hotzone.server.api.dialects.client_tools import OPENAI_TOOLS, SCREEN_TOOLS, Callers, described
from hotzone.server.engine.request import RequestError

_FREE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
ARGUMENTS_FIELD = {"local_shell": "action", "shell": "action", "apply_patch": "operation", "tool_search": "arguments"}
"""For each built-in tool that a client runs: the field in which its calls hold their arguments, as an object."""


class DeclaredTool(NamedTuple):
    """A tool as the client declared it. The model sees a plain function, named with its namespace."""

    name: str
    namespace: str | None
    type: str
    function: Json


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class CustomFormat(Wire):
    definition: str | None = None


class FunctionTool(Verbatim, Markable):
    type: Literal["function", "custom"]
    name: str
    parameters: Annotated[Json | None, EMPTY_IS_ABSENT] = None
    format: CustomFormat | None = None
    output_schema: Any = None
    allowed_callers: Callers = None

    def declared(self, namespace: str | None) -> DeclaredTool:
        function: Json = {"name": flat_name(self.name, namespace)}
        function |= {key: self.sent[key] for key in ("description", "parameters", "strict") if self.sent.get(key)}
        if self.type == "custom":
            function["parameters"] = _FREE_INPUT
            if self.format and (grammar := self.format.definition):
                function = described(function, f"The input follows this grammar:\n{grammar}")
        if self.output_schema:
            function = described(function, f"It returns: {json.dumps(self.output_schema, ensure_ascii=False)}")
        return DeclaredTool(self.name, namespace, self.type, function)


class BuiltInTool(Verbatim, Markable):
    """One that OpenAI defines. Those that it would also run itself, such as its web search, are passed over."""

    type: Literal["web_search"] | str = ""
    parameters: Annotated[Json | None, EMPTY_IS_ABSENT] = None
    allowed_callers: Callers = None

    @property
    def is_hosted(self) -> bool:
        match self.sent:
            case {"type": "shell", "environment": {"type": place}}:
                return place != "local"
            case {"type": "tool_search", "execution": "client"}:
                return False
        return self.type not in (*OPENAI_TOOLS, *SCREEN_TOOLS)

    def declared(self) -> DeclaredTool:
        if self.type in SCREEN_TOOLS:
            raise RequestError(f"tools of the type {self.type} are not supported: the model cannot see a screen")
        if self.type in OPENAI_TOOLS:
            # The client's parser takes only the fields that OpenAI defines.
            function = OPENAI_TOOLS[self.type] | {"strict": True}
        else:
            function = {key: self.sent[key] for key in ("description", "parameters") if self.sent.get(key)}
        match self.sent:
            case {"environment": {"skills": [_, *_] as skills}}:
                function = described(function, f"Skills on this machine: {json.dumps(skills, ensure_ascii=False)}")
        return DeclaredTool(self.type, None, self.type, {"name": self.type} | function)


class Namespace(Verbatim, Markable):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[
        Annotated[
            Annotated[FunctionTool, Tag("FunctionTool")] | Annotated[BuiltInTool, Tag("BuiltInTool")],
            Discriminator(by_type(FunctionTool, otherwise=BuiltInTool)),
        ]
    ]

    def declared(self) -> Iterator[DeclaredTool]:
        """Its own description is given once, with the tool whose name comes first: clients vary their order."""
        tools = list(declared_tools(self.tools, self.name))
        first = min(tools, key=lambda tool: tool.name, default=None)
        for tool in tools:
            about = f"About {self.name}: {self.description}"
            yield (
                tool._replace(function=described(tool.function, about)) if tool is first and self.description else tool
            )


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("FunctionTool")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[BuiltInTool, Tag("BuiltInTool")],
    Discriminator(by_type(FunctionTool, Namespace, otherwise=BuiltInTool)),
]


def declared_tools(tools: Iterable[ResponsesTool], namespace: str | None = None) -> Iterator[DeclaredTool]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from tool.declared()
        elif isinstance(tool, FunctionTool):
            yield tool.declared(namespace)
        elif not tool.is_hosted:
            yield tool.declared()


def hosted_types(tools: Iterable[ResponsesTool]) -> Iterator[str]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from hosted_types(tool.tools)
        elif isinstance(tool, BuiltInTool) and tool.is_hosted:
            yield tool.type


def write_arguments(kind: str, values: Json) -> Json:
    """The fields of a call to a built-in tool, with those that the API requires and the model need not write."""
    implied = {"type": "exec", "env": {}} if kind == "local_shell" else {}
    implied |= {"diff": ""} if kind == "apply_patch" and values.get("type") != "delete_file" else {}
    return {ARGUMENTS_FIELD[kind]: implied | values} | ({"execution": "client"} if kind == "tool_search" else {})


def read_arguments(kind: str, item: Json) -> Json:
    """The inverse of `write_arguments`, so that a call that comes back is known as the model's own."""
    values = item.get(ARGUMENTS_FIELD[kind])
    if not isinstance(values, dict):
        return {}
    implied = write_arguments(kind, {})[ARGUMENTS_FIELD[kind]]
    return {name: value for name, value in values.items() if value is not None and value != implied.get(name)}

"""docs/fields.md lists every field of the official SDKs' request types, and the server does what it says of each."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Literal, NamedTuple, TypedDict, Union, get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from hotzone.compression.conversation import ConversationError
from hotzone.server.api.context import Server
from hotzone.server.api.dialects.anthropic_messages import MessagesBody
from hotzone.server.api.dialects.openai_chat import ChatCompletionBody
from hotzone.server.api.dialects.openai_completions import CompletionBody
from hotzone.server.api.dialects.responses_request import ResponsesBody
from hotzone.server.chat.service import Chat
from hotzone.server.engine.request import RequestError, Sampling
from support import tool

PAGE = Path(__file__).parent.parent / "docs/fields.md"


def typed(**kinds):
    return TypedDict("Fields", kinds, total=False)


def all_of(kind, names):
    return dict.fromkeys(names.split(), kind)


EXTRAS = {
    **all_of(float, "min_p repetition_penalty length_penalty temperature top_p"),
    **all_of(int, "top_k seed min_tokens priority truncate_prompt_tokens prompt_logprobs"),
    **all_of(bool, "ignore_eos use_beam_search include_stop_str_in_output skip_special_tokens return_token_ids"),
    **all_of(bool, "spaces_between_special_tokens return_tokens_as_token_ids"),
    **all_of(bool, "no_stop_trim return_hidden_states separate_reasoning stream_reasoning"),
    **all_of(str, "cache_salt guided_regex guided_grammar grammar request_id prompt_embeds"),
    **all_of(list[int], "stop_token_ids allowed_token_ids"),
    **all_of(list[str], "guided_choice bad_words logits_processors"),
    **all_of(dict, "guided_json mm_processor_kwargs"),
    "structured_outputs": typed(
        json=dict,
        choice=list[str],
        **all_of(bool, "json_object disable_additional_properties"),
        **all_of(str, "regex grammar structural_tag whitespace_pattern"),
    ),
}
CHAT_EXTRAS = EXTRAS | {"chat_template_kwargs": dict, "chat_template": str}
CHAT_EXTRAS |= {"thinking_token_budget": int, "compression": Literal["off"]}
SWITCHES = "add_generation_prompt continue_final_message enable_thinking include_reasoning echo add_special_tokens"
QUESTION = {"role": "user", "content": "Hello"}


class Route(NamedTuple):
    body: type
    sections: tuple
    types: list
    extras: dict
    least: dict


ROUTES = {
    "chat": Route(
        ChatCompletionBody,
        ("Chat completions", "Chat completions and completions", "Every chat route", "Every route"),
        [chat_params.CompletionCreateParamsStreaming],
        CHAT_EXTRAS | all_of(bool, SWITCHES) | {"documents": list[dict]},
        {"messages": [QUESTION], "tools": [tool("one")]},
    ),
    "completions": Route(
        CompletionBody,
        ("Completions", "Chat completions and completions", "Every route"),
        [completion_create_params.CompletionCreateParamsStreaming],
        EXTRAS | {"add_special_tokens": bool},
        {"prompt": "Hello"},
    ),
    "responses": Route(
        ResponsesBody,
        ("Responses", "Every chat route", "Every route"),
        [input_token_count_params.InputTokenCountParams, response_create_params.ResponseCreateParamsStreaming],
        CHAT_EXTRAS,
        {"input": "Hello", "tools": [{"type": "function", "name": "one"}]},
    ),
    "messages": Route(
        MessagesBody,
        ("Messages", "Every chat route", "Every route"),
        [
            beta_params.MessageCreateParamsStreaming,
            message_count_tokens_params.MessageCountTokensParams,
            message_create_params.MessageCreateParamsStreaming,
        ],
        CHAT_EXTRAS,
        {"messages": [QUESTION], "tools": [{"name": "one", "input_schema": {}}]},
    ),
}
# These act on the reply or need a special model, and so have tests of their own in test_fields and test_openai_api.
LATER = {"stream", "stream_options.include_usage", "include_reasoning", "truncation", "echo", "suffix"}
LATER |= {"add_special_tokens"}
# For some fields only certain values make sense, and some objects mean nothing without a field that is optional.
VALUES = {
    "logit_bias": [{"5": 1}],
    "guided_json": [{"type": "string"}],
    "tool_choice[allowed_tools].tools": [[{"type": "function", "name": name}] for name in "xy"],
    "tool_choice[allowed_tools].allowed_tools.tools": [[{"function": {"name": name}}] for name in "xy"],
}
TEXT_FILE = {"file_data": "data:text/plain;base64,aGk="}
NEEDS = {"file": {"file": TEXT_FILE}, "tool_search": {"execution": "client"}}
NEEDS |= {"document": {"source": {"type": "text", "data": "hi"}}}


@cache
def rows():
    """By section: each name as a pattern, with its handling."""
    sections = re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGE.read_text(), re.MULTILINE)
    return {
        title: [
            (name, pattern_of(name), handling)
            for names, handling in re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.MULTILINE)
            for name in re.findall(r"`(.*?)`", names)
        ]
        for title, text in sections
    }


def pattern_of(name):
    def piece(match):
        if match[1]:
            return rf"\[(?:{match[1].replace(',', '|').replace('*', r'\w*')})\]"
        return ".*" if match[0] == "*" else re.escape(match[0])

    return re.compile(re.sub(r"\[(.*?)\]|[*.]", piece, name))


def row_for(route, path):
    """Of several names that match, the one that spells out the most counts."""
    matching = [row for section in route.sections for row in rows()[section] if row[1].fullmatch(path)]
    return max(matching, key=lambda row: len(re.sub(r",[^\]]*|\*", "", row[0])), default=None)


def members(kind, listed=False):
    """The types in a union, each with whether it comes in a list."""
    origin, arguments = get_origin(kind), get_args(kind)
    if hasattr(kind, "__value__"):
        return members(kind.__value__, listed)
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in members(argument, listed)]
    if origin in (list, Iterable, Sequence) or getattr(origin, "__name__", "") == "SequenceNotStr":
        return members(arguments[0], listed=True)
    return [] if kind is type(None) else [(kind, listed)]


hints = cache(get_type_hints)


def tag_of(kind):
    tags = [get_args(tag) for tag, _ in members(hints(kind).get("type", str))]
    return tags[0][0] if tags and tags[0] else None


def samples(kind, path=""):
    """A few values of a type, of which the first two differ."""
    if path.endswith("file_data"):
        return [*TEXT_FILE.values(), "aG8="]
    return VALUES.get(path) or [
        [value] if listed else value for member, listed in members(kind) for value in plain_samples(member, path)
    ]


def plain_samples(kind, path):
    if is_typeddict(kind):
        return [least(kind, path)]
    if get_origin(kind) is Literal:
        return get_args(kind)
    if (get_origin(kind) or kind) in (dict, Mapping, object):
        return [{"title": "x"}, {"title": "y"}]
    return {bool: [True, False], int: [2, 3], float: [0.5, 0.25]}.get(kind, ["x", "y"])


@cache
def required(kind):
    return {name for name, own in get_type_hints(kind, include_extras=True).items() if "Required[" in repr(own)[:40]}


def least(kind, path):
    """An object with its type, and with as little else as makes sense."""
    names = [name for name in hints(kind) if name in required(kind) or name in ("type", "schema")]
    needs = TEXT_FILE if "file_data" in hints(kind) else NEEDS.get(tag_of(kind), {})
    return {name: samples(hints(kind)[name], f"{path}.{name}")[0] for name in names} | needs


class Node(NamedTuple):
    path: str
    requests: list
    """They differ only at the path."""
    is_leaf: bool


def nodes(route, fields, path, own, wrap: Callable):
    """Every field at or below an object, down to those that are not honoured. `wrap` makes a request of the object."""
    for name, kind in fields.items():
        if name == "type":
            continue
        place, objects = f"{path}.{name}".lstrip("."), [member for member in members(kind) if is_typeddict(member[0])]
        values = [wrap(own | {name: value}) for value in samples(kind, place)]
        row = row_for(route, place)
        if row and row[2] != "honoured":  # An object shows its handling only once its own fields are set.
            values += [wrap(own | {name: value}) for value in filled(objects, place)]
        if row and row[2] == "note":  # The file is named in place of being sent.
            values = [wrap(own | {name: value, "file_data": None}) for value in samples(kind, place)]
        yield Node(place, [wrap(own), *values], not objects)
        if not row or row[2] != "honoured":
            continue
        is_union = len({tag_of(member) for member, _ in objects} - {None}) > 1
        for member, listed in objects:
            inner = f"{place}[{tag_of(member)}]" if is_union else place

            def wrap_inner(value, name=name, listed=listed):
                return wrap(own | {name: [value] if listed else value})

            start, inner_row = least(member, inner), row_for(route, inner)
            if is_union:
                yield Node(inner, [wrap(own | {name: []} if listed else own), wrap_inner(start)], is_leaf=False)
            if inner_row and inner_row[2] == "honoured":
                yield from nodes(route, hints(member), inner, start, wrap_inner)


def filled(objects, path):
    for kind, listed in objects:
        value = {name: samples(own, f"{path}.{name}")[0] for name, own in hints(kind).items()}
        yield [value] if listed else value


@cache
def nodes_of(name):
    route = ROUTES[name]
    fields = {field: kind for one in route.types for field, kind in hints(one).items()} | route.extras
    return list(nodes(route, fields, "", route.least, lambda request: request))


class Outcome(NamedTuple):
    request: object = None
    ignored: str = ""
    error: str = ""


def outcome_of(route, fields, server):
    try:
        body = route.body.checked(fields)
        if route.body is CompletionBody:
            return Outcome(body.requests(server), body.ignored_names)
        return Outcome(replace(body.request(Sampling(), None), lifetimes={}), body.ignored_names)
    except (ConversationError, RequestError) as error:
        return Outcome(error=str(error))


def behaves(node, handling, outcomes):
    before, *after = outcomes
    name = re.findall(r"\w+", node.path)[-1]
    served = [outcome for outcome in after if not outcome.error]
    match handling:
        case "refused":
            return any(name in outcome.error and re.search("not supported|must", outcome.error) for outcome in after)
        case "reported":
            return served == after and any(outcome.ignored != before.ignored for outcome in after)
        case "note":
            return served == after and all("omitted: this model" in repr(outcome.request) for outcome in after)
        case "no effect":
            return not before.error and all(
                outcome.request == before.request and not outcome.ignored for outcome in after
            )
        case "honoured" if node.path in LATER:
            return not any(outcome.ignored for outcome in after)
        case "honoured" if node.is_leaf and len(after) > 1 and node.requests[1] != node.requests[2]:
            return any(outcome.request != before.request for outcome in served)
        case "honoured":
            return any(not outcome.ignored and "omitted: this" not in repr(outcome.request) for outcome in served)
    return False


@pytest.mark.parametrize("name", ROUTES)
def test_the_table_has_every_field_of_the_sdks(name):
    assert len(nodes_of(name)) > 40
    assert sorted({node.path for node in nodes_of(name) if not row_for(ROUTES[name], node.path)}) == []


def test_every_name_in_the_table_is_a_field():
    used = {row[0] for name in ROUTES for node in nodes_of(name) if (row := row_for(ROUTES[name], node.path))}
    assert {row[0] for section in rows().values() for row in section} - used == set()


@pytest.mark.parametrize("name", ROUTES)
def test_the_server_does_what_the_table_says(name, quick_engine):
    route, server, wrong = ROUTES[name], Server(quick_engine, Chat(quick_engine), None, None, "model"), {}
    for node in nodes_of(name):
        if row := row_for(route, node.path):
            outcomes = [outcome_of(route, request, server) for request in node.requests]
            if not behaves(node, row[2], outcomes):
                wrong[node.path] = row[2], {outcome.error or outcome.ignored for outcome in outcomes}
    assert not wrong, "\n".join(map(str, wrong.items()))

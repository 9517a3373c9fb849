"""The fields that vLLM adds to every request that generates."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hotzone.compression.conversation import parse_json
from hotzone.compression.openai_format import Json, Wire, unsupported
from hotzone.server.chat.reply.grammar import MAX_SCHEMA_CHARACTERS
from hotzone.server.chat.types import Constraints
from hotzone.server.engine.request import RequestError

_Schema = Annotated[Json | None, BeforeValidator(lambda value: _parsed(value) if isinstance(value, str) else value)]
_NO_GRAMMAR = unsupported("give a JSON schema, a regex or a choice")
_NO_SAMPLER = unsupported("the sampler has no such step; logit_bias can favour or ban tokens")
_NO_STOP_STRING = unsupported("a reply never holds its stop string")
_NO_TOKEN_IDS = unsupported("use /tokenize, or logprobs")
_FIXED_SPACING = unsupported("JSON always gets one space after each comma and colon")


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from error


class StructuredOutputs(Wire):
    json_: Annotated[_Schema, Field(alias="json")] = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: Annotated[Any, _NO_GRAMMAR] = None
    structural_tag: Annotated[Any, _NO_GRAMMAR] = None
    whitespace_pattern: Annotated[Any, _FIXED_SPACING] = None
    disable_additional_properties: Annotated[Any, unsupported("set additionalProperties in the schema")] = None


class Extras(Wire):
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    guided_grammar: Annotated[Any, _NO_GRAMMAR] = None
    grammar: Annotated[Any, _NO_GRAMMAR] = None
    use_beam_search: Annotated[Any, unsupported("there is no beam search")] = None
    min_tokens: Annotated[Any, unsupported("ignore_eos with max_tokens gives an exact length")] = None
    allowed_token_ids: Annotated[Any, _NO_SAMPLER] = None
    bad_words: Annotated[Any, _NO_SAMPLER] = None
    logits_processors: Annotated[Any, _NO_SAMPLER] = None
    include_stop_str_in_output: Annotated[Any, _NO_STOP_STRING] = None
    # vllm-router adds these four, with these harmless values, to every chat completion that it passes on.
    no_stop_trim: Annotated[Any, _NO_STOP_STRING] = None
    separate_reasoning: Annotated[Any, unsupported("reasoning always has a field of its own", True)] = None
    stream_reasoning: Annotated[Any, unsupported("reasoning streams with the rest", True)] = None
    return_hidden_states: Annotated[Any, unsupported("hidden states are not kept")] = None

    skip_special_tokens: Annotated[Any, unsupported("a reply never holds special tokens", True)] = None
    truncate_prompt_tokens: Annotated[Any, unsupported("shorten the prompt before you send it")] = None
    prompt_logprobs: Annotated[Any, unsupported("use /v1/completions with echo and logprobs", None)] = None
    prompt_embeds: Annotated[Any, unsupported("send text or token ids")] = None
    return_token_ids: Annotated[Any, _NO_TOKEN_IDS] = None
    return_tokens_as_token_ids: Annotated[Any, _NO_TOKEN_IDS] = None

    def shaped(self, constraints: Constraints) -> Constraints:
        """With the shape that these fields ask of the answer."""
        own = self.structured_outputs or StructuredOutputs()
        schemas = [own.json_, self.guided_json, {"type": "object"} if own.json_object else None]
        patterns = (own.regex or "", self.guided_regex or "", *(own.choice or ()), *(self.guided_choice or ()))
        if sum(map(len, patterns)) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(f"a regex or a choice may take {MAX_SCHEMA_CHARACTERS:,} characters")
        choices = [_any_of(choice) for choice in (own.choice, self.guided_choice) if choice is not None]
        shapes: list[Json] = [{"schema": schema, "strict": True} for schema in schemas if schema is not None]
        shapes += [{"pattern": regex} for regex in (own.regex, self.guided_regex, *choices) if regex is not None]
        if len(shapes) + constraints.shapes_answer > 1:
            raise RequestError("give only one of an output format, structured_outputs and the guided_ fields")
        return replace(constraints, **shapes[0]) if shapes else constraints


def _any_of(texts: list[str]) -> str:
    if not texts:
        raise RequestError("the choice in structured_outputs or guided_choice is empty")
    # Python's re.escape writes some characters in ways that llguidance reads otherwise.
    return "|".join(
        re.sub(r"(?a)[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text) for text in texts
    )

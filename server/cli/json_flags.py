"""Reads the flags of `hotzone serve` whose values are JSON, as they are in vLLM."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from hotzone.server.engine.request import RequestError, Sampling

_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://[^\s/?#@]+")
_SETTINGS = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "max_new_tokens": int,
}


def read_origins(values: Iterable[str]) -> list[str]:
    """Each value is a JSON list, or origins with commas between them. They come back in lower case."""
    origins = []
    for value in values:
        for given in _parsed("--allowed-origins", value) if value.lstrip().startswith("[") else value.split(","):
            if not isinstance(given, str) or not _ORIGIN.fullmatch(origin := given.strip().lower().removesuffix("/")):
                raise ValueError(f"--allowed-origins takes origins such as http://localhost:3000, and not {given!r}")
            origins.append(origin)
    return origins


def read_generation_config(text: str | None) -> dict[str, Any]:
    """The values by their names in `Sampling`."""
    flag = "--override-generation-config"
    stated = {} if text is None else _parsed(flag, text)
    if not isinstance(stated, dict):
        raise ValueError(f'{flag} takes a JSON object, such as {{"temperature": 0.5}}')
    for name, value in stated.items():
        if name not in _SETTINGS:
            raise ValueError(f"{flag} cannot set {name!r}; it takes {', '.join(_SETTINGS)}")
        if type(value) not in (int, _SETTINGS[name]):
            raise ValueError(f"{flag}: {name} must be a {'whole ' * (_SETTINGS[name] is int)}number, not {value!r}")
    if stated.get("max_new_tokens", 1) < 1:
        raise ValueError(f"{flag}: max_new_tokens must be at least 1")
    values = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in stated.items()}
    try:
        replace(Sampling(), **values)
    except RequestError as error:
        raise ValueError(f"{flag}: {error}") from error
    return values


def _parsed(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{flag} is not valid JSON: {error}") from error

"""`hotzone connect`."""

import json
import secrets
import shlex
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, NamedTuple

import typer

from hotzone.server.cli import options, terminal

_LARGER_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
_SESSION_HEADER = "X-Session-ID"
_WORKING_ROOM = 2048  # tokens that a client needs beyond its first prompt to do anything


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    OPENCODE = "opencode"
    PI = "pi"


class Endpoint(NamedTuple):
    url: str
    model: str
    context: int
    key: str
    session: str
    """A router keeps all requests that carry this on one replica, which has their cache."""

    @property
    def output(self) -> int:
        """Clients set this much aside, and compact their history in what is left."""
        return min(32000, self.context // 4)


def _claude_code(endpoint: Endpoint) -> dict[str, str]:
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        "ANTHROPIC_MODEL": endpoint.model,
        "ANTHROPIC_CUSTOM_HEADERS": f"{_SESSION_HEADER}: {endpoint.session}",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
    }
    return {"your shell": "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())}


def _codex(endpoint: Endpoint) -> dict[str, str]:
    config = f"""model = {json.dumps(endpoint.model)}
model_provider = "hotzone"
model_context_window = {endpoint.context}

[model_providers.hotzone]
name = "hotzone"
base_url = {json.dumps(endpoint.url + "/v1")}
env_key = "HOTZONE_CLIENT_KEY"
http_headers = {{ "{_SESSION_HEADER}" = "{endpoint.session}" }}
wire_api = "responses\""""
    return {"~/.codex/config.toml": config, "your shell": f"export HOTZONE_CLIENT_KEY={shlex.quote(endpoint.key)}"}


def _opencode(endpoint: Endpoint) -> dict[str, str]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{endpoint.url}/v1",
            "apiKey": endpoint.key,
            "headers": {_SESSION_HEADER: endpoint.session},
        },
        "models": {endpoint.model: {"limit": {"context": endpoint.context, "output": endpoint.output}}},
    }
    config = {"model": f"hotzone/{endpoint.model}", "provider": {"hotzone": provider}}
    return {"~/.config/opencode/opencode.json": json.dumps(config, indent=2)}


def _pi(endpoint: Endpoint) -> dict[str, str]:
    provider = {
        "baseUrl": f"{endpoint.url}/v1",
        "api": "openai-completions",
        "apiKey": endpoint.key,
        "headers": {_SESSION_HEADER: endpoint.session},
        "models": [{"id": endpoint.model, "contextWindow": endpoint.context, "maxTokens": endpoint.output}],
    }
    compaction = {"reserveTokens": min(16384, endpoint.output), "keepRecentTokens": min(20000, endpoint.context // 4)}
    settings = {"defaultProvider": "hotzone", "defaultModel": endpoint.model, "compaction": compaction}
    return {
        "~/.pi/agent/models.json": json.dumps({"providers": {"hotzone": provider}}, indent=2),
        "~/.pi/agent/settings.json": json.dumps(settings, indent=2),
    }


# For each client: the tokens in its first prompt, and its settings by the place where they go.
CLIENTS: dict[Client, tuple[int, Callable[[Endpoint], dict[str, str]]]] = {
    Client.CLAUDE_CODE: (20000, _claude_code),
    Client.CODEX: (8700, _codex),
    Client.OPENCODE: (7600, _opencode),
    Client.PI: (1400, _pi),
}


def connect(
    client: Annotated[str, typer.Argument(metavar="CLIENT", help=", ".join(Client))],
    url: options.ServerUrl = options.DEFAULT_URL,
    api_key: options.ClientKey = None,
) -> None:
    """Print the settings that point an agent at a running server."""
    import asyncio

    from hotzone.server.client import Remote

    with terminal.plain_errors():
        name = "claude-code" if client.lower() == "claude" else client.lower()
        if name not in list(Client):
            raise ValueError(f"unknown client {client!r}; choose one of {', '.join(Client)}")
        remote = Remote(url, api_key=api_key)
        model = asyncio.run(remote.describe())
        if "max_model_len" not in model:
            raise ValueError(f"the server at {url} does not state its context size")
    first_prompt, settings = CLIENTS[Client(name)]
    endpoint = Endpoint(
        url=remote.url,
        model=model["id"],
        context=model["max_model_len"],
        key=api_key or "none",
        session=f"hotzone-{secrets.token_hex(8)}",
    )
    for place, text in settings(endpoint).items():
        terminal.say(f"# In {place}:\n{text}\n")
    if first_prompt + _WORKING_ROOM > endpoint.context:
        typer.echo(
            f"# Warning: {name}'s first prompt takes about {first_prompt:,} tokens, so its work cannot fit this "
            f"server's context of {endpoint.context:,}.\n# Serve a model with more room: hotzone serve {_LARGER_MODEL}"
        )

"""A client for any OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx


@dataclass(frozen=True)
class Timing:
    """Times are `time.perf_counter` readings."""

    sent: float
    first_token: float
    last_token: float
    generated: int


class Refused(ConnectionError):
    def __init__(self, url: str, status: int, answer: str) -> None:
        with suppress(ValueError, LookupError, TypeError):
            answer = str(json.loads(answer)["error"]["message"])
        super().__init__(f"{url} answered {status}: {answer[:500]}")
        self.status = status


class Remote:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._model = model
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.AsyncClient(headers=headers, timeout=3600, limits=httpx.Limits(max_connections=None))
        self._naming = asyncio.Lock()

    async def complete(self, prompt: Sequence[int], tokens: int) -> Timing:
        body = {"prompt": list(prompt), "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        timing, _ = await self.generate("/v1/completions", body)
        return timing

    async def generate(self, path: str, body: dict[str, Any]) -> tuple[Timing, dict[str, Any]]:
        """Stream a reply. Returns its timing and its last event, which holds `usage`."""
        body = {"model": await self.model(), "stream": True, "stream_options": {"include_usage": True}} | body
        sent, arrivals, last = time.perf_counter(), [], {}
        async for last in self.events(path, body):
            if any(_carries_tokens(choice) for choice in last.get("choices", ())):
                arrivals.append(time.perf_counter())
        if not arrivals or not last.get("usage"):
            raise ConnectionError(f"{self.url}{path} ended its stream without tokens and usage: {last}")
        return Timing(sent, arrivals[0], arrivals[-1], last["usage"]["completion_tokens"]), last

    async def model(self) -> str:
        async with self._naming:
            if self._model is None:
                self._model = (await self.describe())["id"]
            return self._model

    async def describe(self) -> dict[str, Any]:
        """The server's entry for its model."""
        try:
            response = await self._client.get(f"{self.url}/v1/models")
            if response.status_code == 401:
                raise ConnectionError(f"the server at {self.url} needs a valid --api-key")
            return response.raise_for_status().json()["data"][0]
        except httpx.ConnectError as error:
            raise ConnectionError(f"no model is served at {self.url}: start `hotzone serve`, or give --url") from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
            raise ConnectionError(f"no model is served at {self.url}: {str(error).splitlines()[0]}") from error

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        async with self._response(path, {"model": await self.model()} | body) as response:
            return json.loads(await response.aread())

    @asynccontextmanager
    async def _response(self, path: str, body: dict[str, Any]) -> AsyncIterator[httpx.Response]:
        try:
            async with self._client.stream("POST", self.url + path, json=body) as response:
                if response.is_error:
                    raise Refused(
                        self.url + path, response.status_code, (await response.aread()).decode(errors="replace")
                    )
                yield response
        except httpx.HTTPError as error:
            raise ConnectionError(f"cannot reach {self.url}: {error}") from error

    async def events(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        async with self._response(path, body) as response:
            rest = b""
            async for data in response.aiter_bytes():  # aiter_lines would also split at U+2028
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                        yield json.loads(line[5:])


def _carries_tokens(choice: dict[str, Any]) -> bool:
    delta = {key: value for key, value in choice.get("delta", {}).items() if key != "role"}
    return "text" in choice or any(delta.values()) or bool(choice.get("finish_reason"))

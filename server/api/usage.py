"""A request's totals, over all its choices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hotzone.server.engine.request import Finish


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    first_token_seconds: float
    total_seconds: float

    @classmethod
    def of(cls, finishes: Mapping[int, Finish], choices_per_prompt: int) -> "Usage":
        """A prompt counts once, however many choices continue it."""
        prompts = [finish for choice, finish in finishes.items() if choice % choices_per_prompt == 0]
        return cls(
            sum(finish.prompt_tokens for finish in prompts),
            sum(finish.reused_tokens for finish in prompts),
            sum(finish.generated_tokens for finish in finishes.values()),
            min(finish.first_token_seconds for finish in finishes.values()),
            max(finish.total_seconds for finish in finishes.values()),
        )

    def for_openai(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.reused_tokens},
        }

    def __str__(self) -> str:
        line = (
            f"{self.prompt_tokens:,} prompt tokens, {self.reused_tokens / self.prompt_tokens:.0%} reused, "
            f"first token in {self.first_token_seconds * 1000:,.0f} ms, {self.generated_tokens:,} generated"
        )
        decoding = self.total_seconds - self.first_token_seconds
        return f"{line} at {(self.generated_tokens - 1) / decoding:,.1f} tokens/s" if decoding else line

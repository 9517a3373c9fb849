"""What transformers answers, to hold our own answers against."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from hotzone.server.engine.request import Logprob


class Oracle:
    def __init__(
        self, model: str | Path, dtype: torch.dtype = torch.float32, loader: Any = AutoModelForCausalLM
    ) -> None:
        self._model: PreTrainedModel = loader.from_pretrained(model, dtype=dtype)

    @torch.inference_mode()
    def distributions(self, tokens: Sequence[int], start: int) -> Tensor:
        """The log-probabilities from which each of `tokens[start:]` was drawn."""
        logits = self._model(torch.tensor([list(tokens[:-1])]), logits_to_keep=len(tokens) - start).logits[0]
        return logits.float().log_softmax(dim=-1)

    def errors(self, prompt: Sequence[int], reply: Sequence[Logprob]) -> Tensor:
        """How far each reported log-probability, the alternatives' too, is from transformers'."""
        expected = self.distributions([*prompt, *(logprob.token for logprob in reply)], len(prompt))
        return torch.tensor(
            [
                abs(value - row[token].item())
                for row, logprob in zip(expected, reply, strict=True)
                for token, value in [(logprob.token, logprob.value), *logprob.alternatives]
            ]
        )

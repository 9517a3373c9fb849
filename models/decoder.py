"""One decoder for every supported family."""

from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from hotzone.kernels.batch import BLOCK_SIZE, PagedBatch
from hotzone.kernels.reference import Kernels
from hotzone.models.config import ModelConfig
from hotzone.models.layers import Builder, Layer
from hotzone.models.weights import Weights


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, *, int8: bool = False, progress: bool = False
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.identity = repr((weights.identity, str(kernels.dtype), int8, type(kernels).__name__, config.text))
        self.tiling = kernels.tiling(config.heads // config.kv_heads, config.head_size)
        self.block_shape = (config.kv_heads, 2, BLOCK_SIZE, config.head_size)
        """Of the state that each layer keeps for one block of tokens."""

        build = Builder(config, weights, kernels, int8, "model.")
        hidden = config.source.hidden_size
        rotations = config.rotations().to(kernels.device)
        numbers = track(range(config.layers), "Loading weights", console=Console(stderr=True), disable=not progress)
        self._layers = [Layer(build.within(f"layers.{number}"), rotations) for number in numbers]
        self._norm = build.norm("norm", hidden)
        self._embeddings = weights.read("model.embed_tokens.weight", config.vocabulary, hidden)
        head = (
            self._embeddings
            if config.source.tie_word_embeddings
            else weights.read("lm_head.weight", config.vocabulary, hidden)
        )
        self.logits = build.product(head)

    def forward(self, batch: PagedBatch, pool: Sequence[Tensor]) -> Tensor:
        """Store every token's keys and values, and return the final hidden states of `batch.output_rows`."""
        add_rms_norm = self.kernels.add_rms_norm
        x = self._embeddings.index_select(0, batch.tokens)
        residual = torch.zeros_like(x, dtype=torch.float32)
        for layer, kv in zip(self._layers, pool, strict=True):
            x = layer.attention(add_rms_norm(x, residual, layer.attention_norm), kv, batch)
            if layer is self._layers[-1]:  # from here on, nothing is stored: the other rows are done
                x, residual = x.index_select(0, batch.output_rows), residual.index_select(0, batch.output_rows)
            x = layer.feed_forward(add_rms_norm(x, residual, layer.feed_forward_norm))
        return add_rms_norm(x, residual, self._norm)

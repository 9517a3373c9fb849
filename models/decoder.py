"""One decoder for every supported family."""

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from hotzone.kernels.batch import Batch
from hotzone.models.layers.sublayers import Layer, LayerCaches, PerLayerEmbeddings
from hotzone.models.loading.builder import Builder
from hotzone.models.states import states_of, tiling_of


class Decoder:
    def __init__(self, build: Builder, *, progress: bool = False) -> None:
        self.config, self.kernels = config, kernels = build.config, build.kernels
        self.identity = repr((build.weights.identity, str(kernels.dtype), build.int8, kernels.stored_name, config.text))
        self.tiling = tiling_of(config, kernels)
        self.states = states_of(config, kernels.dtype)
        self.has_readers = not config.layers[-1].stores
        """Whether the last layers store nothing, so that only the tokens whose output is wanted need pass them."""

        numbers, console = range(len(config.layers)), Console(stderr=True)
        quiet = not (progress and console.is_terminal)
        self._layers = [
            Layer(build.within(f"layers.{number}"), number)
            for number in track(numbers, "Loading weights", console=console, transient=True, disable=quiet)
        ]
        self._last_storing = self._layers[sum(layer.stores for layer in config.layers) - 1]
        # The head is linear, so Granite's divisor of the logits can be applied with the last norm's weight.
        self._norm = build.norm("norm", scale=1 / (config.option("logits_scaling") or 1))
        self._embed, self._head = build.vocabulary()
        self._own_inputs = PerLayerEmbeddings(build) if config.option("hidden_size_per_layer_input") else None
        self._embedding_scale = config.embedding_scale(kernels.dtype)
        self._logit_cap = config.option("final_logit_softcapping")

    def forward(self, batch: Batch, memory: LayerCaches, outputs: Batch | None = None) -> Tensor:
        """Store every token's states, and return the final hidden states of `batch.output_rows`.

        `outputs` is a batch of those rows' tokens alone. With it, the layers that store nothing skip all others.
        """
        x = self._embed(batch.tokens)
        if self._embedding_scale != 1:
            x *= self._embedding_scale
        own_inputs = self._own_inputs(batch.tokens, x) if self._own_inputs else None
        residual = torch.zeros_like(x, dtype=torch.float32)
        for layer in self._layers:
            x = layer.mix(x, residual, memory, batch)
            if layer is self._last_storing and (outputs or not self.has_readers):
                rows = batch.output_rows[outputs.output_rows.argsort()] if outputs else batch.output_rows
                x, residual, batch = x.index_select(0, rows), residual.index_select(0, rows), outputs or batch
                own_inputs = None if own_inputs is None else own_inputs.index_select(0, rows)
            x = layer.feed(x, residual, own_inputs)
        x = self.kernels.rms_norm(x, self._norm, residual)
        return x.index_select(0, batch.output_rows) if self.has_readers else x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        return logits.float().div_(self._logit_cap).tanh_().mul_(self._logit_cap) if self._logit_cap else logits

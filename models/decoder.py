"""One decoder for every supported family. What a family does differently is decided once, as its layers are built."""

from collections.abc import Iterator

from rich.console import Console
from rich.progress import track
from torch import Tensor

from hotzone.kernels.batch import Batch
from hotzone.models.layers.embeddings import Embedding, PerLayerEmbeddings, PerLayerInput
from hotzone.models.layers.stream import LayerCaches, Stream, Sublayer, keep_output_rows, switch_to_output_batch
from hotzone.models.layers.sublayers import FeedForwardSublayer, MixerSublayer, StreamScale
from hotzone.models.loading.builder import Builder
from hotzone.models.states import states_of, tiling_of


class Decoder:
    """A decoder-only transformer: an embedding, sublayers that each add to the residual stream, and a head."""

    def __init__(self, build: Builder, *, progress: bool = False) -> None:
        self.config, self.kernels = config, kernels = build.config, build.kernels
        self.tiling = tiling_of(config, kernels)
        self.states = states_of(config, kernels.dtype)
        self.shares_kv = not config.layers[-1].stores
        """Whether the last layers store nothing, so that only the tokens whose output is wanted need pass them."""

        console = Console(stderr=True)
        quiet = not (progress and console.is_terminal)
        numbers = track(range(len(config.layers)), "Loading weights", console=console, transient=True, disable=quiet)
        self._sublayers = [sublayer for number in numbers for sublayer in _sublayers_of(build, number)]
        if config.per_layer_embeddings:
            self._sublayers.insert(0, PerLayerEmbeddings(build, config.per_layer_embeddings))
        # The head is linear, so a scale on the logits can be applied with the last norm's weight.
        self._norm = build.norm("norm", scale=config.logit_scale)
        look_up, self._head = build.vocabulary()
        self._embed = Embedding(build, look_up)

    def forward(self, batch: Batch, caches: LayerCaches, output_batch: Batch | None = None) -> Tensor:
        """Store every token's states, and return the final hidden states of `batch.output_rows`.

        `output_batch` holds those rows' tokens alone. With it, the layers that store nothing skip all other tokens.
        """
        stream = Stream(self._embed(batch.tokens), batch, caches, output_batch)
        for sublayer in self._sublayers:
            sublayer(stream)
        return self.kernels.rms_norm(stream.update, self._norm, stream.residual)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self._head(hidden), self.config.logit_cap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits


def _sublayers_of(model: Builder, number: int) -> Iterator[Sublayer]:
    build, config = model.within(f"layers.{number}"), model.config
    layer, later = config.layers[number], config.layers[number + 1 :]
    yield MixerSublayer(build, layer)
    if not later:
        yield keep_output_rows
    elif layer.stores and not later[0].stores:
        yield switch_to_output_batch
    yield FeedForwardSublayer(build, layer)
    if config.per_layer_embeddings:
        yield PerLayerInput(build, config.per_layer_embeddings.size, number)
    if config.family.layer_scalar:
        yield StreamScale(build)

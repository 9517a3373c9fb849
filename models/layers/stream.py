"""The residual stream, which a forward pass hands from one sublayer to the next."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from hotzone.kernels.batch import Batch
from hotzone.kernels.spans import LayerKind

type LayerCaches = Mapping[LayerKind, Sequence[Tensor]]
"""For each kind of layer, each layer's part of the pool."""


class Stream:
    """Its value is `residual + update`, each `[tokens, hidden]`.

    The two are kept apart so that the next norm can add them in the same kernel. `residual` is float32.
    """

    __slots__ = ("batch", "caches", "output_batch", "per_layer_embeddings", "residual", "update")

    def __init__(self, embeddings: Tensor, batch: Batch, caches: LayerCaches, output_batch: Batch | None) -> None:
        self.update, self.residual = embeddings, torch.zeros_like(embeddings, dtype=torch.float32)
        self.batch, self.caches, self.output_batch = batch, caches, output_batch
        self.per_layer_embeddings: Tensor | None = None

    def keep(self, rows: Tensor) -> None:
        self.update, self.residual = self.update.index_select(0, rows), self.residual.index_select(0, rows)
        if self.per_layer_embeddings is not None:
            self.per_layer_embeddings = self.per_layer_embeddings.index_select(0, rows)


type Sublayer = Callable[[Stream], None]
"""Changes the stream in place."""


def keep_output_rows(stream: Stream) -> None:
    """After the last mixer no token looks at another, so those whose output is not wanted can go."""
    stream.keep(stream.batch.output_rows)


def switch_to_output_batch(stream: Stream) -> None:
    """After the last layer that stores states, the others' attention needs only the wanted tokens as queries."""
    if wanted := stream.output_batch:
        stream.keep(stream.batch.output_rows[wanted.output_rows.argsort()])
        stream.batch = wanted

"""How the cache's memory is shared among the kinds of layer, and the context that this allows."""

from collections.abc import Mapping

from hotzone.kernels.spans import BLOCK_SIZE, LayerKind, blocks_for
from hotzone.models.errors import ModelError
from hotzone.models.families.config import ModelConfig
from hotzone.models.states import State
from hotzone.server.cache.managers.recurrent import SLOTS_FOR_A_SEQUENCE


def share_out(
    size: int, states: Mapping[LayerKind, State], sliding: int, max_model_len: int | None, advice: str
) -> dict[LayerKind, int]:
    """Each pool's number of blocks or snapshots. Beyond what one sequence needs, the kinds get equal bytes.

    `advice` says how to make `size` larger, should it be too small.
    """
    sizes, tokens = {kind: state.size for kind, state in states.items()}, max_model_len or BLOCK_SIZE
    least = {
        LayerKind.FULL: blocks_for(tokens),
        LayerKind.WINDOW: min(blocks_for(tokens), sliding),
        LayerKind.RECURRENT: SLOTS_FOR_A_SEQUENCE,
    }
    units = {kind: least[kind] for kind in sizes}
    spare = size - sum(units[kind] * sizes[kind] for kind in sizes)
    if spare < 0:
        advice = "lower --max-model-len, or " * bool(max_model_len) + advice
        raise ModelError(f"the KV pool has {size:,} bytes, but {tokens:,} tokens need {size - spare:,}: {advice}")
    first, *others = sizes
    for kind in others:
        wanted = size // len(sizes) // sizes[kind]
        if kind is LayerKind.WINDOW:  # it has no use for more tokens than the full layers hold
            wanted = min(max(wanted, sliding), size // (sizes[first] + sizes[kind]))
        more = max(0, min(wanted - units[kind], spare // sizes[kind]))
        units[kind], spare = units[kind] + more, spare - more * sizes[kind]
    units[first] += spare // sizes[first]
    return units


def longest_context(config: ModelConfig, units: Mapping[LayerKind, int], sliding: int) -> int:
    limits = [units[LayerKind.FULL]] if LayerKind.FULL in units else []
    if LayerKind.WINDOW in units and units[LayerKind.WINDOW] < sliding:
        limits.append(units[LayerKind.WINDOW])
    return min([config.context, *(blocks * BLOCK_SIZE for blocks in limits)])


def sliding_blocks(config: ModelConfig, token_budget: int) -> int:
    """With these, a window can slide along a sequence of any length."""
    return blocks_for(config.window + token_budget) + 1

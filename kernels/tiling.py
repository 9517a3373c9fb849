"""Cuts attention into tiles: by tokens, and then by keys, so that a long conversation keeps the whole card busy."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from hotzone.kernels.batch import NO_SLOT, Tile, TileCounts
from hotzone.kernels.spans import BLOCK_SIZE, Span, blocks_for

_ENOUGH_PIECES = 64
_WIDE, _NARROW, _PREFILL = range(len(TileCounts._fields))


class TileSize(NamedTuple):
    tokens: int
    pieces: int = 0
    """How many tiles fill the device. It is 0 for a kernel that shares the keys out by itself."""
    fewest_blocks: int = 1
    """A piece that read less would not be worth its partial result."""

    def wanted(self, tiles: int) -> int:
        """The pieces to cut the keys of that many tiles into. With two for each, none is far above the mean."""
        return max(self.pieces, min(2 * tiles, _ENOUGH_PIECES)) if self.pieces and tiles else 0


class TileSizes(NamedTuple):
    """As in `TileCounts`."""

    wide: TileSize
    narrow: TileSize
    prefill: TileSize
    window: int = 0
    """How many tokens the layer sees, the newest included. It is 0 if it sees them all."""

    def room(self, tiles: TileCounts) -> tuple[TileCounts, int]:
        """The most tiles that these can be cut into, and the most partial results of those that are cut."""
        wanted = [size.wanted(count) for size, count in zip(self[:3], tiles, strict=True)]
        parts = sum(pieces * size.tokens for pieces, size in zip(wanted, self[:3], strict=True))
        return TileCounts(*(pieces + count for pieces, count in zip(wanted, tiles, strict=True))), parts


class Tiling(NamedTuple):
    """The units of work of each kind of layer, if the model has it."""

    full: TileSizes | None = None
    windowed: TileSizes | None = None
    chunk: int = 0
    """The most tokens in one of a recurrence's."""


class _Uncut(NamedTuple):
    tile: Tile
    blocks: range
    """Those that it reads, up to the one that holds its first token."""


class Tiles:
    """Collects one kind of attention's part of a batch. Spans are added in the order of their tokens, and then cut."""

    def __init__(self, sizes: TileSizes, lists: list[int]) -> None:
        """Block tables are appended to `lists`."""
        self._sizes, self._lists = sizes, lists
        self._slots: list[int] = []
        self._shared: list[_Uncut] = []
        self._own: tuple[list[_Uncut], ...] = [], [], []
        self._tiles: list[list[Tile]] = []
        self._parts: list[int] = []

    def share(self, tokens: int, prefix: int, most_tiles: float) -> bool:
        """Read the first `prefix` keys once for the next `tokens` tokens, unless that takes too many tiles."""
        rows = _split(len(self._slots), tokens, self._sizes.wide.tokens)
        if len(self._shared) + len(rows) > most_tiles:
            return False
        self._shared += [_Uncut(Tile(*row, len(self._lists), 0, prefix), range(prefix // BLOCK_SIZE)) for row in rows]
        return True

    def add(self, span: Span, prefix: int = 0) -> int:
        """`prefix` is shared. Returns where the span's block table is in the lists."""
        sizes, first = self._sizes, len(self._slots)
        blocks = span.window_block_table if sizes.window else span.block_table
        table = len(self._lists) - self._oldest(span.start)
        self._lists += blocks[self._oldest(span.start) : blocks_for(span.reach)]
        places = range(span.start, span.stop)
        self._slots += [blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE for place in places]
        size = _PREFILL if not span.is_decode else _NARROW if len(places) <= sizes.narrow.tokens else _WIDE
        for start, count in _split(first, len(places), sizes[:3][size].tokens):
            place = places[start - first]
            read = range(self._oldest(place) or prefix // BLOCK_SIZE, place // BLOCK_SIZE + 1)
            self._own[size].append(_Uncut(Tile(start, count, table, prefix), read))
        return table

    def _oldest(self, position: int) -> int:
        return max(0, position + 1 - self._sizes.window) // BLOCK_SIZE if self._sizes.window else 0

    def cut(self) -> tuple[TileCounts, int]:
        """Returns how many tiles and partial results there are."""
        wide, narrow, prefill = self._own
        self._parts = [0] * len(self._slots)
        self._tiles = list(map(self._cut, (self._shared + wide, narrow, prefill), self._sizes[:3]))
        return TileCounts(*map(len, self._tiles)), sum(self._parts)

    def _cut(self, uncut: Sequence[_Uncut], size: TileSize) -> list[Tile]:
        if not (wanted := size.wanted(len(uncut))):
            return [tile for tile, _ in uncut]
        share, tiles = max(size.fewest_blocks, sum(len(blocks) for _, blocks in uncut) / wanted), []
        for tile, blocks in uncut:
            first, tokens, table, start, stop, _ = tile
            pieces, earlier = max(1, int(len(blocks) / share + 1e-6)), self._parts[first]
            if pieces == 1 and not (start or stop):
                tiles.append(tile)
                continue
            cuts = (blocks[len(blocks) * piece // pieces] * BLOCK_SIZE for piece in range(1, pieces))
            bounds = enumerate(pairwise([start, *cuts, stop]), earlier)
            tiles += [Tile(first, tokens, table, *keys, part) for part, keys in bounds]
            self._parts[first : first + tokens] = [earlier + pieces] * tokens
        return tiles

    def flat(self, tokens: int, counts: TileCounts) -> tuple[list[int], list[int], list[int]]:
        """Slots, tiles and part starts, with padding up to these sizes."""
        padding, tiles = tokens - len(self._slots), []
        for own, count in zip(self._tiles, counts, strict=True):
            tiles += [*chain(*own), *Tile(0, 0, 0) * (count - len(own))]
        return self._slots + [NO_SLOT] * padding, tiles, [0, *accumulate(self._parts + [0] * padding)]


def _split(first: int, count: int, size: int) -> list[tuple[int, int]]:
    """Each tile's first token and length. Later tiles see more keys, and starting them first evens out a launch."""
    return [(first + start, stop - start) for start, stop in pairwise([*range(0, count, size), count])][::-1]

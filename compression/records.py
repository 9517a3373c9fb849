"""What is remembered between turns. Losing a record costs time or a cache miss, never an error."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

_OVERHEAD_BYTES = 400  # of a record's key, its entry and its place in the table


class _Entry(NamedTuple):
    value: Any
    size: int


class RecordStore:
    """Bounded in bytes: the least recently used records go. Safe to share between threads."""

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[tuple[Any, Hashable], _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, owner: Hashable = None, *, read_only: bool = False) -> "Records":
        return Records(self, owner, read_only)

    def get(self, owner: Hashable, key: Hashable, *, refresh: bool) -> Any:
        with self._lock:
            entry = self._entries.get((owner, key))
            if entry and refresh:
                self._entries.move_to_end((owner, key))
        return entry and entry.value

    def put(self, owner: Hashable, key: Hashable, value: Any, size: int) -> None:
        if size > self._max_bytes // 4:
            return  # it would push out too much else
        with self._lock:
            self._remove((owner, key))
            self._entries[owner, key] = entry = _Entry(value, size + _OVERHEAD_BYTES)
            self.size += entry.size
            while self.size > self._max_bytes:
                self._remove(next(iter(self._entries)))

    def clear(self, belongs: Callable[[Any], bool]) -> None:
        """Remove the records of every owner for which `belongs` is true."""
        with self._lock:
            for place in [place for place in self._entries if belongs(place[0])]:
                self._remove(place)

    def _remove(self, place: tuple[Any, Hashable]) -> None:
        if entry := self._entries.pop(place, None):
            self.size -= entry.size


@dataclass(frozen=True)
class Records:
    """One owner's part of a store. A read-only one makes no record and refreshes none."""

    store: RecordStore
    owner: Hashable
    read_only: bool

    def get(self, *key: Hashable) -> Any:
        return self.store.get(self.owner, key, refresh=not self.read_only)

    def put(self, *key: Hashable, value: Any, size: int = 0) -> None:
        if not self.read_only:
            self.store.put(self.owner, key, value, size)

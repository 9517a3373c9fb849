"""What is remembered between turns. Losing a record costs time or a cache miss, never an error."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakSet

_OVERHEAD_BYTES = 400  # of a record's key, its entry and its place in the table


class Record(NamedTuple):
    owner: Any
    key: tuple[Hashable, ...]
    """Its first item is the kind of record."""
    value: Any
    size: int
    used_at: float


class RecordStore:
    """Bounded in bytes: the least recently used records go. Safe to share between threads."""

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self.size = 0
        self.on_put: Callable[[Record], None] | None = None
        self._max_bytes = max_bytes
        self._records: OrderedDict[tuple[Any, Hashable], Record] = OrderedDict()
        self._used_at: dict[tuple[Any, Hashable], float] = {}
        self._views: WeakSet[Records] = WeakSet()
        self._lock = threading.Lock()

    def of(self, owner: Hashable = None, *, read_only: bool = False) -> "Records":
        view = Records(self, owner, read_only)
        with self._lock:
            self._views.add(view)
        return view

    def get(self, owner: Hashable, key: Hashable, *, refresh: bool) -> Any:
        with self._lock:
            record = self._records.get((owner, key))
            if record and refresh:
                place = owner, record.key  # the stored key: comparing an equal one may mean comparing a long text
                self._records.move_to_end(place)
                self._used_at[place] = time.time()
        return record and record.value

    def put(self, record: Record) -> None:
        if record.size > self._max_bytes // 4:
            return  # it would push out too much else
        place = record.owner, record.key
        with self._lock:
            self._remove(place)
            self._records[place], self._used_at[place] = record, record.used_at
            self.size += record.size + _OVERHEAD_BYTES
            while self.size > self._max_bytes:
                self._remove(next(iter(self._records)))
        if self.on_put:
            self.on_put(record)

    def all(self) -> list[Record]:
        """Least recently used first."""
        with self._lock:
            return [record._replace(used_at=self._used_at[place]) for place, record in self._records.items()]

    def clear(self, belongs: Callable[[Any], bool]) -> None:
        """Remove the records of every owner for which `belongs` is true. Its turns in progress add no more."""
        with self._lock:
            for view in self._views:
                view.read_only |= belongs(view.owner)
            for place in [place for place in self._records if belongs(place[0])]:
                self._remove(place)

    def expire(self, used_before: float, spared_kinds: frozenset[str]) -> int:
        """Returns how many went."""
        with self._lock:
            old = takewhile(lambda place: self._used_at[place] < used_before, self._records)
            gone = [place for place in old if self._records[place].key[0] not in spared_kinds]
            for place in gone:
                self._remove(place)
        return len(gone)

    def _remove(self, place: tuple[Any, Hashable]) -> None:
        if record := self._records.pop(place, None):
            del self._used_at[place]
            self.size -= record.size + _OVERHEAD_BYTES


@dataclass(eq=False)
class Records:
    """One owner's part of a store. A read-only one makes no record and refreshes none."""

    store: RecordStore
    owner: Hashable
    read_only: bool

    def get(self, *key: Hashable) -> Any:
        return self.store.get(self.owner, key, refresh=not self.read_only)

    def put(self, *key: Hashable, value: Any, size: int = 0) -> None:
        if not self.read_only:
            self.store.put(Record(self.owner, key, value, size, time.time()))

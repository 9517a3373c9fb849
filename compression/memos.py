"""Results that are kept only to save work. Each can be made again, so losing one costs time and nothing else."""

import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

_OVERHEAD_BYTES = 320
"""What a memo's key, its entry and its place in the table take."""


@dataclass(slots=True)
class _Memo:
    value: Any
    size: int
    used_at: float


class MemoStore:
    """Each owner has a quota in bytes, past which its least recently used memos go. Safe to share between threads."""

    def __init__(self, quota: int = 128 * 2**20) -> None:
        self.sizes: Counter[Hashable] = Counter()
        self.clearings: Counter[Hashable] = Counter()
        """How often each owner has been cleared. A view from before the last time adds nothing."""
        self._quota = quota
        self._memos: defaultdict[Hashable, OrderedDict[Hashable, _Memo]] = defaultdict(OrderedDict)
        self._lock = threading.Lock()

    def of(self, owner: Hashable = None, space: Hashable = None, *, read_only: bool = False) -> "Memos":
        """An owner's spaces share its quota, and none of its memos."""
        return Memos(self, owner, space, read_only, self.clearings[owner])

    def get(self, view: "Memos", key: Hashable) -> Any:
        with self._lock:
            own = self._memos[view.owner]
            if (memo := own.get(key)) and not view.read_only:
                own.move_to_end(key)
                memo.used_at = time.time()
        return memo and memo.value

    def put(self, view: "Memos", key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if view.read_only or view.is_cleared:
                return
            own = self._memos[view.owner]
            self._remove(view.owner, key)
            if size <= self._quota // 4:  # A larger one would push out too much else.
                own[key] = _Memo(value, size + _OVERHEAD_BYTES, time.time())
                self.sizes[view.owner] += own[key].size
            while self.sizes[view.owner] > self._quota:
                self._remove(view.owner, next(iter(own)))

    def clear(self, owner: Hashable) -> None:
        with self._lock:
            self.clearings[owner] += 1
            self._memos.pop(owner, None)
            del self.sizes[owner]

    def expire(self, used_before: float) -> None:
        with self._lock:
            for owner, own in self._memos.items():
                while own and own[oldest := next(iter(own))].used_at < used_before:
                    self._remove(owner, oldest)

    def _remove(self, owner: Hashable, key: Hashable) -> None:
        if memo := self._memos[owner].pop(key, None):
            self.sizes[owner] -= memo.size


@dataclass(frozen=True)
class Memos:
    """One space of one owner. A read-only view makes no memo and refreshes none."""

    store: MemoStore
    owner: Hashable
    space: Hashable
    read_only: bool
    clearings: int

    @property
    def is_cleared(self) -> bool:
        """Whether its owner was cleared after the view was made."""
        return self.clearings != self.store.clearings[self.owner]

    def get(self, *key: Hashable) -> Any:
        return self.store.get(self, (self.space, *key))

    def put(self, *key: Hashable, value: Any, size: int = 0) -> None:
        self.store.put(self, (self.space, *key), value, size)

"""All that a server remembers between turns outside the KV cache: its records, and its memos."""

import math
import threading
import time
from contextlib import suppress

from hotzone.compression.memos import Memos, MemoStore
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.tiers.directory import RECORDS, RECORDS_V1
from hotzone.server.chat.sessions.database import RecordDatabase
from hotzone.server.chat.sessions.migration import migrate, version_1_files
from hotzone.server.chat.sessions.records import Records
from hotzone.server.engine.messages import StoredCache

_MEMO_QUOTA = 512 * 2**20
_RECORD_SHARE = 16
"""Records may take one part in this many of a cache directory's limit."""
_LEAST_RECORD_BYTES = 2**18
_EXPIRY_SECONDS = 0.25


class SessionStore:
    """Each API key has a quota of both, so no key can push out another's. With a cache directory, records go there."""

    def __init__(self, stored: StoredCache | None = None, ttl: float | None = None) -> None:
        self.memos = MemoStore(_MEMO_QUOTA)
        self._stored, self._memo_stores = stored, [self.memos]
        if stored:
            self.database = RecordDatabase(
                stored.path / RECORDS, max(_LEAST_RECORD_BYTES, stored.limit // _RECORD_SHARE)
            )
            migrate(stored.path / RECORDS_V1, self.database)
        else:
            self.database = RecordDatabase()
        self._closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, args=(ttl,), name="hotzone-expiry", daemon=True)
        if ttl:
            self.database.expire(time.time() - ttl)
            self._sweeper.start()

    def of(self, scope: Scope, *, read_only: bool = False) -> tuple[Records, Memos]:
        memos = self.memos.of(scope.api_key, scope.salt, read_only=read_only)
        return Records(self.database, self._stored.model if self._stored else "", scope, memos), memos

    def further_memos(self, quota: int) -> MemoStore:
        """For what should expire and be cleared with the rest, and yet have a quota of its own."""
        self._memo_stores.append(MemoStore(quota))
        return self._memo_stores[-1]

    def clear(self, api_key: str | None) -> None:
        """Raises OSError if any of the key's records may be left on disk."""
        for store in self._memo_stores:
            store.clear(api_key)
        self.database.clear(api_key)
        self._remove_unmigrated(written_before=math.inf)
        if self._stored and not self.database.is_stored and (self._stored.path / RECORDS).exists():
            raise OSError(f"cannot open {self._stored.path / RECORDS}")

    def _remove_unmigrated(self, written_before: float) -> None:
        """A file of version 1 that could not be migrated may hold any key's text, so it can only go whole."""
        for file in version_1_files(self._stored.path / RECORDS_V1) if self._stored else ():
            if file.stat().st_mtime < written_before:
                file.unlink()

    def close(self) -> None:
        self._closed.set()
        if self._sweeper.is_alive():
            self._sweeper.join()
        self.database.close()

    def _sweep(self, ttl: float) -> None:
        while not self._closed.wait(_EXPIRY_SECONDS):
            for store in self._memo_stores:
                store.expire(time.time() - ttl)
            with suppress(OSError):
                self._remove_unmigrated(written_before=time.time() - ttl)
            self.database.expire(time.time() - ttl)

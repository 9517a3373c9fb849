"""A server's records between turns: kept on disk if there is a cache directory, expired, and cleared."""

import threading
import time

from hotzone.compression.records import RecordStore
from hotzone.server.cache.tiers.files import RECORDS
from hotzone.server.chat.sessions.archive import Archive
from hotzone.server.chat.sessions.history import HASH_ONLY_KINDS
from hotzone.server.engine.engine import Engine

_UPKEEP_SECONDS = 0.25


class Memory:
    def __init__(self, engine: Engine) -> None:
        self.records = RecordStore()
        self._further: list[RecordStore] = []
        self._ttl, disk = engine.settings.cache_ttl, engine.core.disk
        self._archive = disk and Archive(self.records, disk.directory.path / RECORDS, disk.record_bytes, disk.model)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        if self._ttl or self._archive:
            self._upkeep()
            self._thread.start()
            engine.before_close.callback(self._close)

    def further_store(self, max_bytes: int) -> RecordStore:
        """For what should expire and be cleared with the records, but neither reach the disk nor push them out."""
        self._further.append(RecordStore(max_bytes))
        return self._further[-1]

    def clear(self, api_key: str | None) -> None:
        for store in (self.records, *self._further):
            store.clear(lambda scope: scope.api_key == api_key)
        if self._archive:
            self._archive.flush(rewrite=True)

    def _keep_up(self) -> None:
        while not self._closed.wait(_UPKEEP_SECONDS):
            self._upkeep()

    def _upkeep(self) -> None:
        for store in self._further if self._ttl else ():
            store.expire(time.time() - (self._ttl or 0), frozenset())
        # Hashes stay, so that a conversation's next turn can be told that it expired.
        expired = self._ttl and self.records.expire(time.time() - self._ttl, HASH_ONLY_KINDS)
        if self._archive:
            self._archive.flush(rewrite=bool(expired))

    def _close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._archive:
            self._archive.flush(rewrite=True)  # with the times of last use

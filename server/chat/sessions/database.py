"""The sqlite database that holds records: its tables, each key's quota, expiry and clearing.

A record is what a turn leaves behind that cannot be made again from a later request. Losing one costs a cache miss,
so a database that fails is logged and fails no request.
"""

import json
import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hotzone.server.logs import Complaints

log = logging.getLogger("hotzone")

QUOTA = 512 * 2**20
"""The bytes of records that one API key may have."""
_ROW_BYTES = 150
"""What a record takes beside its values, in `records` and its indexes."""
_MOST_EVICTED = 4
"""For each byte written, so that a limit which was lowered is reached gradually."""
_SECONDS_BETWEEN_STAMPS = 60

# Every record has a row in `records`, and its values in the table for its type. These names are in users'
# directories: any change but a new table needs a new file name and a migration.
_RECORD = "record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, size INTEGER NOT NULL, expires INTEGER NOT NULL, used_at REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS records_by_owner ON records (owner, used_at);
CREATE INDEX IF NOT EXISTS records_by_age ON records (used_at) WHERE expires;
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE TRIGGER IF NOT EXISTS record_added AFTER INSERT ON records BEGIN
    INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER IF NOT EXISTS record_removed AFTER DELETE ON records BEGIN
    UPDATE owners SET size = size - old.size WHERE owner = old.owner;
END;
CREATE TABLE IF NOT EXISTS chunks ({_RECORD} PRIMARY KEY, parent INTEGER, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS levels ({_RECORD} PRIMARY KEY, chunk INTEGER, tail BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS tools ({_RECORD} PRIMARY KEY, definitions TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS links ({_RECORD} PRIMARY KEY, turns BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS dates ({_RECORD} PRIMARY KEY, began TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS turns (
    {_RECORD} PRIMARY KEY, messages_chunk INTEGER, messages_tail BLOB NOT NULL, levels_chunk INTEGER,
    levels_tail BLOB NOT NULL, tools_chunk INTEGER, tools_tail BLOB NOT NULL, replies TEXT NOT NULL,
    conversation TEXT NOT NULL, retrieves INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
    prompt_digest BLOB NOT NULL, stem_digest BLOB NOT NULL, forms_digest BLOB NOT NULL, ended_at REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS replies (
    {_RECORD}, round INTEGER NOT NULL, messages TEXT NOT NULL, prompt_length INTEGER NOT NULL,
    prompt_digest BLOB NOT NULL, tokens BLOB NOT NULL, tail TEXT NOT NULL, text TEXT NOT NULL,
    PRIMARY KEY (record, round)
);
"""
_EXPIRING = frozenset({"levels", "tools", "replies"})
"""The other tables hold only hashes, dates and tools' names. They stay, so that a turn can be reported as expired."""
_IDS = "(SELECT value FROM json_each(?))"


class Record(NamedTuple):
    table: str
    id: int
    rows: Sequence[Sequence[object]]
    """Without their first column, which is the id."""

    @property
    def size(self) -> int:
        values = (value for row in self.rows for value in row)
        return _ROW_BYTES + sum(len(value) if isinstance(value, str | bytes) else 8 for value in values)


class RecordDatabase:
    """In memory, or in a file. Safe to share between threads."""

    def __init__(self, file: Path | None = None, limit: int | None = None, quota: int = QUOTA) -> None:
        """Past `limit` bytes in all, the key that has the most gives way."""
        self.clearings: Counter[str | None] = Counter()
        """How often each key has been cleared. A turn from before the last time adds nothing."""
        self._file, self._limit, self._quota = file, limit, quota
        self._lock = threading.RLock()
        self._uses: dict[int, float] = {}
        """Times of use that are not yet written. A turn reads hundreds of records, and most will be read again soon."""
        self._next_stamp = 0.0
        self._complaints = Complaints("Cannot use the records of earlier turns")
        try:
            self._connection = self._open(file)
        except (sqlite3.Error, OSError) as error:
            log.warning("Cannot open %s, so records are kept in memory: %s", file, error)
            self._file, self._connection = None, self._open(None)
        self.is_stored = self._file is not None

    def _open(self, file: Path | None) -> sqlite3.Connection:
        if file:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(mode=0o600)
        connection = sqlite3.connect(file or ":memory:", check_same_thread=False)
        log_pages = min(256, max(1, (self._limit or 0) // 8 // 4096))
        try:
            connection.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                f"PRAGMA wal_autocheckpoint = {log_pages}; PRAGMA journal_size_limit = {4096 * log_pages};"
                "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
                f"BEGIN; {_SCHEMA} COMMIT;"
            )
        except sqlite3.DatabaseError as error:
            is_discarded = self._discard_if_damaged(connection, error)
            connection.close()
            if not is_discarded:
                raise
            return self._open(file)
        return connection

    def select(self, query: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                return self._connection.execute(query, parameters).fetchall()
            except sqlite3.Error as error:
                self._failed(error)
                return []

    def existing(self, ids: Sequence[int]) -> set[int]:
        """It asks for one row, because sqlite3 lets go of the GIL for each, and may wait long to get it back."""
        if not ids:
            return set()
        rows = self.select(f"SELECT json_group_array(id) FROM records WHERE id IN {_IDS}", json.dumps(ids))
        return set(json.loads(rows[0][0])) if rows else set()

    def touch(self, ids: Iterable[int], used_at: float) -> None:
        with self._lock:
            self._uses.update(dict.fromkeys(ids, used_at))

    def write(
        self, api_key: str | None, records: Sequence[Record], used_at: float, *, clearings: int, evicts: bool = True
    ) -> bool:
        """Returns whether they were written. `clearings` is the key's count from when their turn began."""

        def insert() -> None:
            owner, execute = _owner(api_key), self._connection.executemany
            self._delete([record.id for record in records])
            rows = [(record.id, owner, record.size, record.table in _EXPIRING, used_at) for record in records]
            execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", rows)
            for table in {record.table for record in records}:
                values = [(record.id, *row) for record in records if record.table == table for row in record.rows]
                execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values[0]))})", values)
            if evicts:
                self._evict(owner, _MOST_EVICTED * sum(record.size for record in records))
            if time.monotonic() > self._next_stamp:
                self._stamp()

        records = list({record.id: record for record in records}.values())
        with self._lock:
            return clearings == self.clearings[api_key] and self._transact(insert)

    def _evict(self, owner: str, at_most: int) -> None:
        sizes = Counter(dict(self._connection.execute("SELECT owner, size FROM owners")))
        excess = sizes[owner] - self._quota
        if excess <= 0 and self._limit is not None:
            owner, excess = sizes.most_common(1)[0][0], sizes.total() - self._limit
        if excess <= 0:
            return
        self._stamp()
        excess, victims = min(excess, at_most), []
        oldest = self._connection.execute("SELECT id, size FROM records WHERE owner = ? ORDER BY used_at", (owner,))
        while excess > 0 and (row := oldest.fetchone()):
            victims.append(row[0])
            excess -= row[1]
        oldest.close()
        self._delete(victims)

    def expire(self, used_before: float) -> None:
        def delete() -> None:
            self._stamp()
            self._connection.execute("DELETE FROM records WHERE expires AND used_at < ?", (used_before,))

        with self._lock:
            if self.select("SELECT 1 FROM records WHERE expires AND used_at < ? LIMIT 1", used_before):
                self._transact(delete)
                self.select("PRAGMA wal_checkpoint(TRUNCATE)")  # The write-ahead log still holds their text.

    def clear(self, api_key: str | None) -> None:
        """Raises OSError if the key's records cannot be removed."""
        with self._lock:
            self.clearings[api_key] += 1
            try:
                self._reopen_if_deleted()
                with self._connection:
                    self._connection.execute("DELETE FROM records WHERE owner = ?", (_owner(api_key),))
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            except sqlite3.Error as error:
                if not self._discard_if_damaged(self._connection, error):
                    raise OSError(f"cannot change {self._file}: {error}") from error

    def sync(self) -> bool:
        """Returns whether all that was written is now safely in the file."""
        return [row[0] for row in self.select("PRAGMA wal_checkpoint(TRUNCATE)")] == [0]

    def close(self) -> None:
        with self._lock:
            self._transact(self._stamp)
            self._connection.close()

    def _delete(self, ids: list[int]) -> None:
        self._connection.execute(f"DELETE FROM records WHERE id IN {_IDS}", (json.dumps(ids),))

    def _stamp(self) -> None:
        by_time: dict[float, list[int]] = {}
        for id, used_at in self._uses.items():
            by_time.setdefault(used_at, []).append(id)
        self._uses, self._next_stamp = {}, time.monotonic() + _SECONDS_BETWEEN_STAMPS
        changes = [(used_at, json.dumps(ids)) for used_at, ids in by_time.items()]
        self._connection.executemany(f"UPDATE records SET used_at = max(used_at, ?) WHERE id IN {_IDS}", changes)

    def _transact(self, change: Callable[[], None]) -> bool:
        try:
            self._reopen_if_deleted()
            with self._connection:
                change()
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            return False
        return True

    def _reopen_if_deleted(self) -> None:
        if self._file and not self._file.exists():
            self._connection.close()
            self._connection = self._open(self._file)

    def _discard_if_damaged(self, connection: sqlite3.Connection, error: Exception) -> bool:
        """A damaged file could never be changed again, not even to take a key's text out of it."""
        if not (self._file and getattr(error, "sqlite_errorname", "").startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT"))):
            return False
        log.warning("Starting the damaged %s anew: %s", self._file.name, error)
        connection.close()
        Path(f"{self._file}-wal").unlink(missing_ok=True)
        self._file.unlink(missing_ok=True)
        return True

    def _failed(self, error: Exception) -> None:
        with suppress(OSError):
            if self._discard_if_damaged(self._connection, error):
                return
        self._complaints.add(error)


def _owner(api_key: str | None) -> str:
    return json.dumps(api_key)

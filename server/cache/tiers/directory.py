"""A cache directory: its lock, the block files of every model in it, and the one size limit that they share."""

import fcntl
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import BlockPool
from hotzone.server.cache.tiers import files
from hotzone.server.sizes import format_size

log = logging.getLogger("hotzone")

# These names are in users' directories, so they must never change.
FOLDERS = {LayerKind.FULL: "blocks-v1", LayerKind.WINDOW: "windows-v1", LayerKind.RECURRENT: "snapshots-v1"}
RECORDS_V1 = "records-v1"
RECORDS = "records-v2.sqlite3"
MODELS = "models-v2.json"
_LOCK = "lock"
_RECORD_FILES = RECORDS, f"{RECORDS}-wal"
_OUR_ENTRIES = {_LOCK, MODELS, RECORDS_V1, *_RECORD_FILES, *FOLDERS.values()}
_OUR_STEM = re.compile("[0-9a-f]{64}")

_HEADROOM = 50
"""One part in this many of the limit is left free, because records grow between two checks of the size."""
_MOST_EVICTED = 4
"""For each byte written. A limit that was lowered is then reached gradually, and not at the start."""


class BlockFile(NamedTuple):
    path: Path
    size: int
    used_at: float
    model: str | None = None
    """None if the file is damaged."""
    owner: str | None = None
    parent: bytes = b""
    tokens: bytes = b""


def block_file_name(parent: bytes, tokens: bytes) -> str:
    """The parent descends from the model's identity, so two models' files never have one name."""
    return hashlib.sha256(parent + tokens).hexdigest() + files.SUFFIX


class CacheDirectory:
    """One process holds it at a time. Opening it deletes no data, and files that are not ours are never touched.

    The engine's thread decides what stays. `worker` does the reading, writing and removing, in the order asked.
    """

    def __init__(self, path: Path, limit: int) -> None:
        """Raises BlockingIOError if another process holds it."""
        self.path, self.limit = path.expanduser().resolve(), limit
        self.room_for_blocks = limit - limit // _HEADROOM
        self.worker = ThreadPoolExecutor(1, "hotzone-disk")
        self._lock: int | None = None
        self._pools: dict[BlockPool, int] = {}
        """The running model's, each with the size of one of its files."""
        self._unremoved: dict[Path, str | None] = {}
        """Files that could not be removed, with their owners. Only the worker uses this."""
        self.make()
        self._others = {file.path: file for file in sorted(self._scan(), key=lambda file: file.used_at)}
        """The files that the running model cannot use, least recently used first."""
        self._others_bytes = sum(file.size for file in self._others.values())
        if self._others_bytes > limit:
            sizes = format_size(self._others_bytes), format_size(limit)
            log.warning("%s holds %s, so it shrinks to its limit of %s as new blocks are written", self.path, *sizes)

    def make(self) -> None:
        """Make and lock the directory: at the start, and again if someone deletes it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if {entry.name for entry in self.path.iterdir()} <= _OUR_ENTRIES:  # A folder with other uses keeps its mode.
            self.path.chmod(0o700)
        if self._lock is None or not os.fstat(self._lock).st_nlink:
            lock = os.open(self.path / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(lock)
                raise
            self._unlock()
            self._lock = lock
        for name in FOLDERS.values():
            (self.path / name).resolve().mkdir(mode=0o700, parents=True, exist_ok=True)

    def _scan(self) -> Iterator[BlockFile]:
        for path in (path for name in FOLDERS.values() for path in (self.path / name).iterdir()):
            if not (_OUR_STEM.fullmatch(path.stem) and path.is_file()):
                continue
            if path.suffix == files.UNFINISHED:
                path.unlink()
            elif path.suffix == files.SUFFIX:
                yield _describe(path)

    def holds(self, model: str) -> bool:
        """Whether there are blocks with this model's name. Ask before the model adopts them."""
        return any(file.model == model for file in self._others.values())

    def adopt(self, kind: LayerKind, model: str) -> list[BlockFile]:
        """Hand the running model its files of one kind, least recently used first."""
        folder = self.path / FOLDERS[kind]
        own = [file for file in self._others.values() if file.model == model and file.path.parent == folder]
        for file in own:
            self.disown(file.path)
        return own

    def disown(self, path: Path) -> None:
        """From now on the running model accounts for this file."""
        if file := self._others.pop(path, None):
            self._others_bytes -= file.size

    def count(self, pool: BlockPool, file_bytes: int) -> None:
        self._pools[pool] = file_bytes

    def make_room(self, size: int) -> bool:
        """Evict the least recently used files of any model, so that `size` more bytes fit."""
        used = self._others_bytes + sum(pool.occupied * file_bytes for pool, file_bytes in self._pools.items())
        for name in _RECORD_FILES:
            with suppress(OSError):
                used += (self.path / name).stat().st_size
        excess = min(used + size - self.room_for_blocks, _MOST_EVICTED * size)
        while excess > 0:
            oldest = {pool: block.used_at for pool in self._pools if (block := pool.next_to_evict())}
            pool, other = min(oldest, key=oldest.__getitem__, default=None), next(iter(self._others.values()), None)
            if other and (pool is None or other.used_at <= oldest[pool]):
                self._drop(other)
                excess -= other.size
            elif pool:
                pool.evict()
                excess -= self._pools[pool]
            else:
                return False
        return True

    def expire(self, used_before: float) -> None:
        while (oldest := next(iter(self._others.values()), None)) and oldest.used_at < used_before:
            self._drop(oldest)

    def clear(self, api_key: str | None) -> Future[None]:
        """Remove a key's files, of every model. The future fails with OSError if any is left."""
        for file in [file for file in self._others.values() if file.owner == api_key or file.model is None]:
            self._drop(file._replace(owner=api_key))
        return self.worker.submit(self._remove_what_is_left, api_key)

    def _drop(self, file: BlockFile) -> None:
        self.disown(file.path)
        self.remove(file.path, file.owner)

    def remove(self, path: Path, owner: str | None) -> None:
        self.worker.submit(self._remove, path, owner)

    def _remove(self, path: Path, owner: str | None) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            if not self._unremoved:
                log.warning("Cannot remove files from the cache directory: %s", error)
            self._unremoved[path] = owner

    def _remove_what_is_left(self, api_key: str | None) -> None:
        for path in [path for path, owner in self._unremoved.items() if owner == api_key]:
            path.unlink(missing_ok=True)
            del self._unremoved[path]

    def close(self) -> None:
        self.worker.shutdown()
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _describe(path: Path) -> BlockFile:
    stat = path.stat()
    try:
        fields, _ = files.read(path, header_only=True)
        parent, tokens = bytes.fromhex(fields["parent"]), bytes.fromhex(fields["tokens"])
        if block_file_name(parent, tokens) != path.name:
            raise ValueError("it has another block's name")
        owner = json.loads(fields["owner"])
        return BlockFile(path, stat.st_size, stat.st_mtime, fields["model"], owner, parent, tokens)
    except (OSError, KeyError, ValueError) as error:
        log.warning("Passing over the damaged cache file %s: %s", path.name, error)
        return BlockFile(path, stat.st_size, used_at=0)

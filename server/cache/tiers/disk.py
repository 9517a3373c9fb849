"""The running model's blocks in a cache directory, one to a file."""

import json
import logging
import os
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from hotzone.kernels.spans import LayerKind
from hotzone.server.cache.block_pool import Block
from hotzone.server.cache.hashing import Scope
from hotzone.server.cache.tiers import files
from hotzone.server.cache.tiers.directory import FOLDERS, CacheDirectory, block_file_name
from hotzone.server.cache.tiers.tier import Tier
from hotzone.server.cache.transfers import Bytes, PendingBytes
from hotzone.server.logs import Complaints

log = logging.getLogger("hotzone")

_HEADER_BYTES = 4096
_QUEUED_BYTES = 2**28  # Beyond this the disk is not keeping up, and blocks wait on the device.


class DiskTier(Tier):
    """A file's time is its last use, so that eviction and expiry go on in the same order after a restart."""

    name = "disk"
    writes_through = True

    def __init__(
        self, kind: LayerKind, directory: CacheDirectory, *, model: str, block_bytes: int, share: float
    ) -> None:
        """`model` is the name that this model's files carry, and `share` is this kind's part of the size limit."""
        self._directory, self._folder, self._model = directory, directory.path / FOLDERS[kind], model
        self._block_bytes, self._file_bytes = block_bytes, block_bytes + _HEADER_BYTES
        self._writes: deque[tuple[Future[bool], Block, Path, int]] = deque()
        """The worker's unchecked jobs, each with its block, its file and the bytes that it holds in memory."""
        self._queued_bytes = 0
        self._complaints = Complaints("Cannot write to the cache directory")
        stored = directory.adopt(kind, model)
        super().__init__(kind, max(len(stored), int(share * directory.room_for_blocks) // self._file_bytes))
        self.pool.on_forget = self._remove  # Even now, a block may be forgotten for a longer one that covers it.
        for file in stored:
            block = self.pool.allocate()
            self.pool.commit(block, Scope(file.owner), file.parent, file.tokens, None)
            self.pool.release(block, file.used_at)
        directory.count(self.pool, self._file_bytes)

    def _file(self, block: Block) -> Path:
        return self._folder / block_file_name(block.parent, block.tokens)

    def _remove(self, block: Block) -> None:
        self._directory.remove(self._file(block), block.api_key)

    @property
    def ready(self) -> bool:
        while self._writes and self._writes[0][0].done():
            write, block, file, size = self._writes.popleft()
            self._queued_bytes -= size
            if not write.result() and self._file(block) == file:
                self.pool.forget(block)
        return self._queued_bytes < _QUEUED_BYTES

    def _make_room(self) -> bool:
        if self._file_bytes > self._directory.room_for_blocks:
            return False
        is_full = self.pool.occupied == self.pool.size
        if is_full and self.pool.cached:
            self.pool.evict()
        return self.pool.available > 0 and self._directory.make_room(self._file_bytes)

    def _used(self, block: Block, data: PendingBytes | None) -> None:
        file, size = self._file(block), 0 if data is None else self._file_bytes
        owner = json.dumps(block.api_key)
        fields = {"model": self._model, "owner": owner, "parent": block.parent.hex(), "tokens": block.tokens.hex()}
        self._directory.disown(file)  # A damaged file may have had this name.
        write = self._directory.worker.submit(self._write, file, fields, data, block.used_at)
        self._writes.append((write, block, file, size))
        self._queued_bytes += size

    def _write(self, file: Path, fields: dict[str, str], data: PendingBytes | None, used_at: float) -> bool:
        """Runs on the worker, and returns whether the file is there."""
        try:
            if data is not None:
                if not file.parent.is_dir():
                    self._directory.make()
                files.write(file, fields, data())
            os.utime(file, (used_at, used_at))
        except OSError as error:
            if data is not None:
                self._complaints.add(error)
            return data is None and os.path.exists(file)
        return True

    def fetch(self, block: Block) -> Future[int | Bytes]:
        return self._directory.worker.submit(self._read, self._file(block), block.parent.hex() + block.tokens.hex())

    def _read(self, file: Path, wanted: str) -> Bytes:
        """Runs on the worker."""
        started = time.perf_counter()
        try:
            fields, data = files.read(file)
            if fields["parent"] + fields["tokens"] != wanted or len(data) != self._block_bytes:
                raise files.DamagedFileError(f"{file} is damaged: it holds another block")
        except OSError as error:
            log.warning("Computing a block again: %s", error)
            raise
        self.timed(time.perf_counter() - started)
        return data

"""Blocks on disk, one to a file. A thread of its own does the reading and writing, in the order asked."""

import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hotzone.server.cache.block_pool import Block
from hotzone.server.cache.hashing import TOKEN_BYTES, Scope
from hotzone.server.cache.tiers import files
from hotzone.server.cache.tiers.files import log
from hotzone.server.cache.tiers.tier import Arrival, Tier

_HEADER_BYTES = 4096
_QUEUED_BYTES = 2**28  # beyond this the disk is not keeping up, and blocks wait on the device


class Disk(NamedTuple):
    """A cache directory that this process holds, and how it is shared out."""

    directory: files.CacheDirectory
    size: int
    model: str
    """A digest of everything that makes states and tokens what they are."""

    @property
    def record_bytes(self) -> int:
        return min(2**27, self.size // 50)


class DiskTier(Tier):
    name = "disk"
    writes_through = True

    def __init__(
        self, pool: Tensor, folder: Path, size: int, model: str, erase_after: Callable[[Tensor, int], None] | None
    ) -> None:
        self._pool, self._folder, self._model, self._erase_after = pool, folder, model, erase_after
        self._file_bytes = pool[:, 0].nbytes + _HEADER_BYTES
        super().__init__(size // self._file_bytes)
        self.pool.on_forget = self._remove
        self._worker = ThreadPoolExecutor(1, "hotzone-disk")
        self._writes: deque[tuple[Future[bool], Block, Path]] = deque()
        self._last_complaint = 0.0
        self._index()

    def _file(self, block: Block) -> Path:
        return self._folder / (hashlib.sha256(block.parent + block.tokens).hexdigest() + files.SUFFIX)

    def _index(self) -> None:
        """Take in what an earlier run left. Another model's files could never match, and only take room."""
        foreign = 0
        for used_at, file in sorted((file.stat().st_mtime, file) for file in self._folder.glob(f"*{files.SUFFIX}")):
            try:
                fields, _ = files.read(file, header_only=True)
                found = Block(0, tokens=bytes.fromhex(fields["tokens"]), parent=bytes.fromhex(fields["parent"]))
                scope = Scope(json.loads(fields["owner"]))
                if self._file(found) != file or not found.tokens or len(found.tokens) % TOKEN_BYTES:
                    raise ValueError("it has another block's name")
            except (OSError, KeyError, ValueError) as error:
                log.warning("Dropping the damaged cache file %s: %s", file.name, error)
                files.remove(file)
                continue
            foreign += fields.get("model") != self._model
            if fields.get("model") != self._model or not self.pool.size:
                files.remove(file)
                continue
            block = self.pool.allocate()
            self.pool.publish(block, scope, found.parent, found.tokens, None)
            self.pool.release(block, used_at)
        if foreign:
            log.warning("Dropped %d cache files of another model, or of other weights or settings", foreign)

    @property
    def ready(self) -> bool:
        while self._writes and self._writes[0][0].done():
            write, block, file = self._writes.popleft()
            if not write.result() and self._file(block) == file:
                self.pool.forget(block)
        return len(self._writes) * self._file_bytes < _QUEUED_BYTES

    def store(self, source: int, block: Block) -> None:
        states = self._pool[:, source].to("cpu", copy=True).contiguous()
        if self._erase_after:
            self._erase_after(states, len(block.tokens) // TOKEN_BYTES)  # what is there is someone else's
        owner = json.dumps(block.api_key)
        fields = {"model": self._model, "owner": owner, "parent": block.parent.hex(), "tokens": block.tokens.hex()}
        file, data = self._file(block), states.view(-1).view(torch.uint8).numpy()
        self._writes.append((self._worker.submit(self._write, file, fields, data), block, file))

    def _write(self, file: Path, fields: dict[str, str], data: files.Bytes) -> bool:
        try:
            files.write(file, fields, data)
        except OSError as error:
            if time.monotonic() > self._last_complaint + 10:
                self._last_complaint = time.monotonic()
                log.warning("Cannot write to the cache directory: %s", error)
            return False
        return True

    def fetch(self, block: Block) -> Future[Arrival]:
        return self._worker.submit(self._read, self._file(block), block.parent.hex() + block.tokens.hex())

    def _read(self, file: Path, wanted: str) -> Arrival:
        started = time.perf_counter()
        try:
            fields, data = files.read(file)
            if fields["parent"] + fields["tokens"] != wanted or len(data) != self._file_bytes - _HEADER_BYTES:
                raise files.DamagedFileError(f"{file} is damaged: it holds another block")
        except OSError as error:
            log.warning("Computing a block again: %s", error)
            raise
        self.timed(time.perf_counter() - started)

        def arrive(target: int) -> None:
            self._pool[:, target] = torch.from_numpy(data).view(self._pool.dtype).view_as(self._pool[:, target])

        return arrive

    def touch(self, block: Block) -> None:
        """A file's time is its last use, so that eviction and expiry go on in the same order after a restart."""

        def stamp(file: Path, when: float) -> None:
            with suppress(OSError):  # it could not be written
                os.utime(file, (when, when))

        self._worker.submit(stamp, self._file(block), block.used_at)

    def _remove(self, block: Block) -> None:
        self._worker.submit(files.remove, self._file(block))

    def settle(self) -> None:
        self._worker.submit(int).result()

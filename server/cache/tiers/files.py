"""The files of a cache directory: safetensors that are versioned, checksummed, private, and whole or absent."""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

log = logging.getLogger("hotzone")

VERSION = "1"
SUFFIX = ".safetensors"
_UNFINISHED = ".part"
_LOCK = "lock"
BLOCKS, WINDOWS, SNAPSHOTS, RECORDS = _FOLDERS = [
    f"{name}-v{VERSION}" for name in ("blocks", "windows", "snapshots", "records")
]

Bytes = NDArray[np.uint8]


class DamagedFileError(OSError):
    pass


class CacheDirectory:
    """Held by one process at a time."""

    def __init__(self, path: Path) -> None:
        """Raises BlockingIOError if another process holds it."""
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if {entry.name for entry in path.iterdir()} <= {_LOCK, *_FOLDERS}:  # not a folder that has other uses
            path.chmod(0o700)
        self._lock = os.open(path / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise
        for name in _FOLDERS:
            (path / name).mkdir(mode=0o700, exist_ok=True)
            for leftover in (path / name).glob(f"*{_UNFINISHED}"):
                leftover.unlink()

    def model(self) -> str | None:
        """Whose files it holds. They are all one model's, so the first that can be read tells."""
        for file in (file for name in _FOLDERS for file in (self.path / name).glob(f"*{SUFFIX}")):
            with suppress(OSError):
                return read(file, header_only=True)[0].get("model")
        return None

    def close(self) -> None:
        os.close(self._lock)


def _checksum(fields: Mapping[str, str], data: Bytes) -> str:
    digest = hashlib.sha256(json.dumps(dict(fields), sort_keys=True).encode())
    digest.update(data.data)
    return digest.hexdigest()


def write(file: Path, fields: Mapping[str, str], data: Bytes) -> None:
    """It is not synced: after a power cut, the checksum tells."""
    fields = {**fields, "version": VERSION}
    write_whole(file, save({"data": data}, {**fields, "sha256": _checksum(fields, data)}))


def write_whole(file: Path, content: bytes) -> None:
    """For its owner alone. Readers see the old content or the new."""
    unfinished = file.with_suffix(_UNFINISHED)
    try:
        unfinished.touch(mode=0o600)
        unfinished.write_bytes(content)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def read(file: Path, *, header_only: bool = False) -> tuple[dict[str, str], Bytes]:
    """Raises OSError. A header alone is not checked against the checksum."""
    try:
        with safe_open(file, "np") as tensors:
            fields = dict(tensors.metadata() or {})
            data = np.empty(0, np.uint8) if header_only else tensors.get_tensor("data")
    except (SafetensorError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{file} is damaged: {error}") from error
    checksum = fields.pop("sha256", None)
    if fields.get("version") != VERSION or not (
        header_only or (data.dtype == np.uint8 and checksum == _checksum(fields, data))
    ):
        raise DamagedFileError(f"{file} is damaged: its checksum or its version is wrong")
    return fields, data


def remove(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Cannot remove a cache file: %s", error)

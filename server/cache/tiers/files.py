"""The files of a cache directory: safetensors that are versioned, checksummed, private, and whole or absent."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hotzone.server.cache.transfers import Bytes

VERSION = "1"
SUFFIX = ".safetensors"
UNFINISHED = ".part"


class DamagedFileError(OSError):
    pass


def _checksum(fields: Mapping[str, str], data: Bytes) -> str:
    digest = hashlib.sha256(json.dumps(dict(fields), sort_keys=True).encode())
    digest.update(data.data)
    return digest.hexdigest()


def write(file: Path, fields: Mapping[str, str], data: Bytes) -> None:
    """The file is not synced. After a power cut, its checksum tells whether it is whole."""
    fields = {**fields, "version": VERSION}
    write_whole(file, save({"data": data}, {**fields, "sha256": _checksum(fields, data)}))


def write_whole(file: Path, content: bytes) -> None:
    """Only its owner can read the file, and a reader sees either the old content or the new."""
    unfinished = file.with_suffix(UNFINISHED)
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

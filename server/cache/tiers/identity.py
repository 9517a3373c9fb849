"""Which of a cache directory's blocks are this model's. A model is known by the content of its files."""

import hashlib
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hotzone.server.cache.tiers import files
from hotzone.server.cache.tiers.directory import MODELS, CacheDirectory
from hotzone.server.sizes import format_size

log = logging.getLogger("hotzone")

_REMEMBERED_FILES = 4096
_UNIMPORTANT_SETTINGS = "transformers_version", "_name_or_path"

type Stamp = tuple[int, int, int, int]
"""A file's inode, size and times. Any write changes the last of them, even one that puts the other time back."""


def stamp(file: Path) -> Stamp:
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class Fingerprint(NamedTuple):
    """All that makes a model's states what they are."""

    weights: Mapping[Path, Stamp]
    """As they were before they were loaded. Random weights have no files."""
    dtype: str
    int8: bool
    backend: str
    config: str

    @property
    def version_1(self) -> str:
        """The identity that version 1 of the directory gave it, which went by the files' stamps."""
        weights = repr(list(self.weights.values())) if self.weights else "random"
        return repr((weights, self.dtype, self.int8, self.backend, self.config))


def stored_name(identity: str) -> str:
    """What a model's files and records are marked with."""
    return hashlib.sha256(identity.encode()).hexdigest()


def identify(model: Fingerprint, directory: CacheDirectory) -> str:
    """The identity that the model's block hashes descend from.

    A block's hash covers a salt that is not stored, so blocks cannot be hashed anew. A model that finds its
    blocks from version 1 therefore keeps their identity, and the directory notes which content that stands for.
    """
    catalogue = directory.path / MODELS
    digests: dict[str, str] = {}
    identities: dict[str, str] = {}
    with suppress(OSError, ValueError, LookupError, TypeError):  # Without it, the weights are only read again.
        known = json.loads(catalogue.read_bytes())
        digests, identities = dict(known["digests"]), dict(known["identities"])

    digests |= _new_digests(model.weights, digests)
    config = {name: value for name, value in json.loads(model.config).items() if name not in _UNIMPORTANT_SETTINGS}
    weights = sorted(digests[str(one)] for one in model.weights.values())
    content = stored_name(json.dumps([weights, model.dtype, model.int8, model.backend, config], sort_keys=True))
    if directory.holds(stored_name(model.version_1)):
        identities[content] = model.version_1

    latest = dict(list(digests.items())[-_REMEMBERED_FILES:])
    try:
        files.write_whole(catalogue, json.dumps({"digests": latest, "identities": identities}).encode())
    except OSError as error:
        log.warning("Cannot write to the cache directory: %s", error)
    return identities.get(content, content)


def _new_digests(weights: Mapping[Path, Stamp], known: Mapping[str, str]) -> dict[str, str]:
    """The SHA-256 of each file that has not been seen with this stamp, by its stamp."""

    def digest(file: Path) -> str:
        with file.open("rb") as content:
            result = hashlib.file_digest(content, "sha256").hexdigest()
        if stamp(file) != weights[file]:
            raise OSError(f"{file} changed while it was being loaded")
        return result

    unseen = [file for file, one in weights.items() if str(one) not in known]
    if unseen:
        size = format_size(sum(weights[file][1] for file in unseen))
        log.info("Reading %s of weights once, so that the cache directory knows them by their content", size)
    with ThreadPoolExecutor() as threads:
        return {str(weights[file]): result for file, result in zip(unseen, threads.map(digest, unseen), strict=True)}

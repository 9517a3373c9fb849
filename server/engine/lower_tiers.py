"""Sets up the tiers below the device's pools. Each tier's room is shared as the device's is."""

import errno
import hashlib
import logging

import torch

from hotzone.kernels.spans import LayerKind
from hotzone.models.decoder import Decoder
from hotzone.models.errors import ModelError
from hotzone.server.cache.tiers import files
from hotzone.server.cache.tiers.tier import Tier
from hotzone.server.engine.disk_tier import Disk, DiskTier
from hotzone.server.engine.execution.memory import free_bytes
from hotzone.server.engine.execution.runner import ModelRunner
from hotzone.server.engine.host_tier import HostTier
from hotzone.server.engine.settings import DEFAULT_MODEL, EngineSettings
from hotzone.server.sizes import GIB, format_size

log = logging.getLogger("hotzone")

_FOLDERS = {LayerKind.FULL: files.BLOCKS, LayerKind.WINDOW: files.WINDOWS, LayerKind.RECURRENT: files.SNAPSHOTS}


def claim_directory(settings: EngineSettings, model: Decoder) -> Disk | None:
    if settings.cache_dir is None:
        return None
    try:
        directory = files.CacheDirectory(settings.cache_dir.expanduser())
    except BlockingIOError:
        log.warning("Another server is using %s, so this one keeps no cache on disk", settings.cache_dir)
        return None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ModelError(f"cannot use --cache-dir {settings.cache_dir}: {error.strerror}") from error
        log.warning("The disk of %s is full, so no cache is kept there", settings.cache_dir)
        return None
    identity = hashlib.sha256(model.identity.encode()).hexdigest()
    # The default model is one that the user may never have chosen, so it must not cost them another's cache.
    if settings.model == DEFAULT_MODEL and directory.model() not in (None, identity):
        log.warning("%s holds another model's cache, so it is left alone and no cache is kept on disk", directory.path)
        directory.close()
        return None
    for kind in _FOLDERS.keys() - model.states.keys():  # only another model can have left these
        for file in (directory.path / _FOLDERS[kind]).glob(f"*{files.SUFFIX}"):
            files.remove(file)
    return Disk(directory, settings.disk_cache_size, identity)


def lower_tiers(settings: EngineSettings, runner: ModelRunner, disk: Disk | None) -> dict[LayerKind, list[Tier]]:
    host, free = settings.host_cache_memory, free_bytes(torch.device("cpu"))
    if host is None:
        host = min(32 * GIB, free // 4) if runner.device.type == "cuda" else 0
    elif host > free:
        raise ModelError(f"--host-cache-memory asks for {format_size(host)}, but {format_size(free)} are free")
    tiers: dict[LayerKind, list[Tier]] = {}
    total = sum(pool.nbytes for pool in runner.pools.values())
    for kind, pool in runner.pools.items():
        tiers[kind] = [HostTier(pool, host * pool.nbytes // total)] if host else []
        if disk:
            folder, size = disk.directory.path / _FOLDERS[kind], (disk.size - disk.record_bytes) * pool.nbytes // total
            erase_after = None if kind is LayerKind.RECURRENT else runner.model.kernels.erase_after
            tiers[kind].append(DiskTier(pool, folder, size, disk.model, erase_after))
    return tiers

"""What a server says once it is ready."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hotzone.kernels.spans import BLOCK_SIZE, LayerKind
from hotzone.server.cli.options import DEFAULT_URL
from hotzone.server.engine.request import Sampling
from hotzone.server.sizes import format_size

if TYPE_CHECKING:
    from hotzone.server.api.access import Access
    from hotzone.server.engine.engine import Engine


def welcome(engine: "Engine", name: str, host: str, port: int, access: "Access") -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    flags = ("" if url == DEFAULT_URL else f" --url {shlex.quote(url)}") + (" --api-key KEY" if access.api_keys else "")
    rows = [
        ("Model", f"{name}, with a context of {engine.context:,} tokens"),
        ("Device", f"{engine.info.device}, in {engine.info.dtype}"),
        ("Sampling", _sampling(engine.defaults)),
    ]
    for tier, pools in engine.stats().pools.items():
        amounts = (_amount(engine, kind, pool.total) for kind, pool in pools.items())
        rows.append(("KV pool" if tier == "device" else f"{tier.title()} tier", ", ".join(amounts)))
    rows += [
        ("API", f"{url}/v1"),
        ("Dashboard", f"{url}/#secret={access.dashboard_secret}"),
        ("Try next", f"{_command()} chat{flags}"),
        ("or", f"{_command()} connect pi{flags}   (or opencode, codex, claude-code)"),
    ]
    return "\n".join(f"{label:11}{text}" for label, text in rows)


def _sampling(defaults: Sampling) -> str:
    plain = vars(Sampling())
    stated = {name: value for name, value in vars(defaults).items() if name == "temperature" or value != plain[name]}
    return ", ".join(f"{name} {value:g}" for name, value in stated.items())


def _amount(engine: "Engine", kind: LayerKind, blocks: int) -> str:
    tokens, size = blocks * BLOCK_SIZE, engine.info.block_bytes[kind]
    what = {LayerKind.WINDOW: f"{tokens:,} tokens of windows", LayerKind.RECURRENT: f"{blocks:,} snapshots"}
    return f"{what.get(kind, f'{tokens:,} tokens')} in {format_size(blocks * size)}"


def _command() -> str:
    """`make serve` does not put its environment on the PATH."""
    own = Path(sys.executable).with_name("hotzone")
    return "hotzone" if shutil.which("hotzone") or not own.exists() else shlex.quote(os.path.relpath(own))

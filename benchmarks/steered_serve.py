"""`hotzone serve` with its sampler overruled: steered_serve.py SCRIPTS.json serve MODEL ..."""

import json
import sys
from pathlib import Path

from steering import Steering

from hotzone.server.cli.main import app
from hotzone.server.engine import engine

scripts = json.loads(Path(sys.argv.pop(1)).read_bytes())


class SteeredEngine(engine.Engine):
    def __enter__(self) -> "SteeredEngine":
        Steering(
            self.core, lambda prompt: scripts.pop(0) if len(prompt) > 8 else None
        ).__enter__()  # not the readiness probe
        return self


engine.Engine = SteeredEngine
app()

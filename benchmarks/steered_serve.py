"""`hotzone serve` with its sampler overruled: steered_serve.py SCRIPTS.json serve MODEL ..."""

import json
import sys
from functools import partial
from pathlib import Path

from steering import load_steered

from hotzone.server.cli.main import app
from hotzone.server.engine import hosts

scripts = json.loads(Path(sys.argv.pop(1)).read_bytes())
hosts.CoreProcess = partial(hosts.CoreProcess, loader=partial(load_steered, scripts))
app()

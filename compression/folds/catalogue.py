"""Every fold, and which are used by default."""

from hotzone.compression.folds.line_numbers import LINE_NUMBERS
from hotzone.compression.folds.listings import DIRECTORIES, PATHS, ROOT
from hotzone.compression.folds.references import REREADS, RERUNS
from hotzone.compression.folds.repeats import REPEATS
from hotzone.compression.folds.spacing import GUTTERS, JSON
from hotzone.compression.folds.terminal import COLOUR, PROGRESS

BEFORE_ELISION = (COLOUR, PROGRESS, JSON)
"""These settle what a result's lines are, so they come before any line is dropped."""
AFTER_ELISION = (REPEATS, DIRECTORIES, ROOT, GUTTERS, REREADS, RERUNS, PATHS, LINE_NUMBERS)

FOLDS = {fold.name: fold for fold in (*BEFORE_ELISION, *AFTER_ELISION)}
DEFAULT_FOLDS = frozenset(FOLDS) - {GUTTERS.name, PATHS.name, LINE_NUMBERS.name}
"""Those that a model of a few billion parameters reads as well as the original; see docs/evaluation.md."""
SMALL_GRANITE_FOLDS = DEFAULT_FOLDS - {JSON.name, REREADS.name} | {GUTTERS.name}
"""Granite 350M misreads minified JSON, and cannot quote a line through a reference. It misses line numbers anyway."""

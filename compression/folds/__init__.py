"""Folds: shorter spellings of a tool result that lose nothing.

- catalogue: FOLDS, DEFAULT_FOLDS
- fold: Fold, Context
- sources: Sources
- floor: surviving_words
"""

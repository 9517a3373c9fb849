"""Folds: shorter spellings of a tool result that lose nothing. `catalogue` lists them."""

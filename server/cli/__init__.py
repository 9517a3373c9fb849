"""The `hotzone` command."""

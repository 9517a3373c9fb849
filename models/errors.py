"""The one error of this package."""


class ModelError(ValueError):
    """A model cannot be found, read or run. The message says why, in one line."""

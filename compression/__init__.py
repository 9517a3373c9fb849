"""Context compression for agents: a library by itself, with no server and no torch."""

from hotzone.compression.library import Compressor, compress

__all__ = ["Compressor", "compress"]

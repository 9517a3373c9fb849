"""What an engine is started with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


@dataclass(frozen=True)
class EngineSettings:
    """Most fields are the flags of `hotzone serve`, under the same names."""

    model: str = DEFAULT_MODEL
    """A hub name or a folder."""
    device: str = "auto"
    dtype: str = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: int | None = None
    kv_cache_memory: int | None = None
    """Bytes."""
    host_cache_memory: int | None = None
    """Bytes. By default none on a CPU."""
    cache_dir: Path | None = None
    disk_cache_size: int = 16 * 2**30
    cache_ttl: float | None = None
    """Seconds."""
    token_budget: int | None = None
    """Tokens in one step: --max-num-batched-tokens. By default, what suits the device."""
    max_running: int | None = None
    """Sequences in one step: --max-num-seqs. By default, what suits the device."""
    quantization: Literal["int8"] | None = None
    speculation: bool = True
    graphs: bool = True
    """Whether steps on a GPU are replayed from CUDA graphs. --enforce-eager turns that off."""
    overlap: bool | None = None
    """Whether a step is launched before the last one's tokens have reached the host. By default, on a GPU."""
    progress: bool = False
    gpu_memory_utilization: float | None = None
    """The share of the card's total memory that this server may use. `kv_cache_memory` overrides it."""

    def __post_init__(self) -> None:
        share = self.gpu_memory_utilization
        if share is not None and not 0 < share <= 1:
            raise ValueError(f"--gpu-memory-utilization is a share above 0 and at most 1, such as 0.9, not {share:g}")

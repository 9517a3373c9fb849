import functools

import pytest
from hypothesis import HealthCheck, settings

from hotzone.server.gpu_check.oracle import save_random_model
from support import SMOL, serving

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    return functools.cache(lambda family="llama": str(save_random_model(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="session")
def server():
    """A real `hotzone serve` of SmolLM2-135M."""
    with serving(SMOL, "--dtype", "float32", "--kv-cache-memory", "256MiB", "--max-model-len", "4096") as running:
        yield running

import functools

import pytest
from hypothesis import HealthCheck, settings
from transformers import AutoTokenizer

from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import EngineSettings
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


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    """Tiny random weights behind SmolLM2's tokenizer, with room for whole sessions."""
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    folder = tmp_path_factory.mktemp("quick")
    save_random_model(folder, "qwen3", vocab_size=49216, max_position_embeddings=49152, eos_token_id=2, **sizes)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def quick_engine(quick_model):
    with Engine(EngineSettings(quick_model, dtype="float32", kv_cache_memory=2**25)) as engine:
        yield engine

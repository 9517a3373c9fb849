import functools
import re

import pytest
from hypothesis import HealthCheck, settings
from steering import Steering, in_thread
from transformers import AutoTokenizer

from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.gpu_check.oracle import save_random_model
from support import SMOL, Served, real_template, serving

PLAIN_MARKERS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
SPECIAL_MARKERS = """
<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>
[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [THINK] [/THINK]
<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|tool> <tool|> <|"|>
"""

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
    """Tiny random weights behind SmolLM2's tokenizer with every family's markers added, and a long context."""
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    folder = tmp_path_factory.mktemp("quick")
    save_random_model(folder, "qwen3", vocab_size=49216, max_position_embeddings=49152, eos_token_id=2, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(PLAIN_MARKERS.split())
    tokenizer.add_tokens(SPECIAL_MARKERS.split(), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def quick_engine(quick_model):
    with Engine(EngineSettings(quick_model, dtype="float32", kv_cache_memory=2**25)) as engine:
        yield engine


@pytest.fixture
def say(quick_engine):
    """Makes the quick engine's next replies these texts, in tokens that a fresh tokenisation would not give."""
    script = []
    encode = quick_engine.tokenizer.encode

    def queue(*texts):
        for text in texts:
            pieces = re.split(r"(?<=[a-z])(?=ing|ead|aris)(?![^<]*[|]>)", text)
            script.append([token for piece in pieces for token in encode(piece)])

    quick_engine.clear_cache()
    with Steering(quick_engine, lambda prompt: script.pop(0) if script else None):
        yield queue
    assert not script


@pytest.fixture(scope="session")
def steered(quick_engine):
    """A real server in this process, with Qwen3's template, so that `say` can choose its words."""
    with in_thread(Chat(quick_engine, real_template("qwen3"))) as url:
        yield Served(url)

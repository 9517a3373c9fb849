import functools
import re

import pytest
from hypothesis import HealthCheck, settings
from steering import Steering, in_thread

from hotzone.server.chat.service import Chat
from hotzone.server.engine.engine import Engine
from hotzone.server.engine.scheduling.costs import CostMeter
from hotzone.server.engine.settings import EngineSettings
from hotzone.server.testing.tiny_models import save_random_model
from support import SMOL, Served, real_template, save_chat_model, serving

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that both processes end at about the same time."""
    longest = "test_gpu_path.py", "test_against_transformers.py", "test_simulated_cards.py", "test_simulated_gpu.py"
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="session", autouse=True)
def fixed_costs():
    """Drafting, scheduling and `auto` follow the measured cost of a step. No test may follow the machine's speed."""
    observe = CostMeter.observe
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CostMeter, "observe", lambda meter, spans, seconds: observe(meter, spans, step_seconds(spans)))
        yield observe


def step_seconds(spans):
    """As on a device whose decoding is bound by memory, so that a likely draft always pays."""
    return 0.02 + 1e-4 * sum(len(span.tokens) for span in spans)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    return functools.cache(lambda family="llama": str(save_random_model(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="session")
def server():
    """A real `hotzone serve` of SmolLM2-135M."""
    with serving(SMOL, "--dtype", "float32", "--kv-cache-memory", "256MiB", "--max-model-len", "4096") as running:
        yield running


@pytest.fixture(scope="module")
def granite():
    """A real `hotzone serve` of the default model."""
    with serving("--kv-cache-memory", "512MiB") as running:
        yield running


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return save_chat_model(tmp_path_factory.mktemp("quick"), "qwen3", **sizes)


@pytest.fixture(scope="session")
def quick_engine(quick_model):
    with Engine(EngineSettings(quick_model, dtype="float32", kv_cache_memory=2**25)) as engine:
        yield engine


@pytest.fixture(scope="session")
def chats(quick_engine):
    """The quick engine under one of the real templates, by its name."""
    return functools.cache(lambda name: Chat(quick_engine, real_template(name)))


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

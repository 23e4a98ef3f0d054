import pytest

from support.serving import serving
from support.tiny import write_tiny_llama
from surefoot import LLM


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """With room for a reply that outlasts any test."""
    return write_tiny_llama(tmp_path_factory.mktemp("served"), max_position_embeddings=32768)


@pytest.fixture(scope="session")
def server(long_model):
    with serving(long_model, "--served-model-name", "tiny", "alias") as server:
        yield server


@pytest.fixture(scope="session")
def reference_llm(long_model):
    flags = {"enforce_eager": True, "async_scheduling": False, "enable_prefix_caching": False, "max_num_seqs": 1}
    with LLM(long_model, **flags) as llm:
        yield llm

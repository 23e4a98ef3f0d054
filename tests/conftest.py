import pytest
import torch

from support.tiny import write_tiny_llama

# The oracles' threads would spin against ours.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama in bfloat16."""
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16)

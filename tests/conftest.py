import gc
import os

import pytest
import torch

from support.engines import LONG_MASK_WAITS
from support.forking import fork_ranks
from support.gpu_run import pytest_addoption, pytest_collection_modifyitems, pytest_configure  # noqa: F401
from support.tiny import write_tiny_llama
from surefoot.errors import warn_once
from surefoot.host.memory import collect_rarely

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    fork_ranks()

# No test, nor any process that one starts, may write into the user's cache folder.
os.environ["SUREFOOT_CACHE_GIB"] = "0"

# The oracles' threads would spin against ours.
torch.set_num_threads(1)

collect_rarely()


def pytest_collection_finish():
    gc.freeze()  # The modules and the tests are there to stay.


@pytest.fixture(autouse=True)
def _no_warning_was_given_yet():
    """Or a test would depend on those that ran before it in its process."""
    warn_once.cache_clear()


@pytest.fixture
def long_mask_waits(monkeypatch):
    for name, seconds in LONG_MASK_WAITS.items():
        monkeypatch.setattr(f"surefoot.engine.bitmasks.{name}", seconds)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama in bfloat16."""
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16)

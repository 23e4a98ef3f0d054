import pytest
import torch

from support.triton_backends import KernelRunner


@pytest.fixture
def backend():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield KernelRunner()

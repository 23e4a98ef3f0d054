import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend, supported_isas
from surefoot.backends.torch_threads import single_threaded


@pytest.fixture(autouse=True)
def seeded_torch():
    # torch's idle threads spin, and would take cores from the pools under test.
    with single_threaded(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(params=supported_isas())
def isa(request):
    return request.param


@pytest.fixture
def backends(isa):
    backends = [CpuBackend(isa, threads) for threads in (1, 2, 5)]
    yield backends
    for backend in backends:
        backend.close()


@pytest.fixture
def backend(isa):
    backend = CpuBackend(isa, threads=2)
    yield backend
    backend.close()


@pytest.fixture
def cpu():
    """For code that all instruction sets share."""
    backend = CpuBackend(threads=2)
    yield backend
    backend.close()

import pytest
import torch

from support.kernels import BATCH_SIZES
from surefoot.backends.cpu.backend import CpuBackend, supported_isas
from surefoot.host.torch_threads import single_threaded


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


# tests/gpu/test_shared_ops.py runs some of these tests on Triton, with its own `backends` and its own of the rest.
@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def batch_sizes():
    return BATCH_SIZES


@pytest.fixture
def attention_tolerance():
    return 5e-6

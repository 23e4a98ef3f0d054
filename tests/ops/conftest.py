import re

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


def pytest_generate_tests(metafunc):
    """A set that would run the same code as another is left out: VNNI serves only the integer GEMM."""
    if "isa" in metafunc.fixturenames:
        fastest, *others = supported_isas()
        twins = ("avx512_vnni", "avx512" if "gemm_integer" in metafunc.module.__name__ else "avx_vnni")
        if not re.search("gemm|paged_attention|kv_cache", metafunc.module.__name__):
            twins += ("avx512",)
        metafunc.parametrize("isa", [fastest, *(isa for isa in others if isa not in twins)])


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

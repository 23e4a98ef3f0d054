"""Runs the tests that are written for every backend on the Triton kernels."""

import pytest
from backends.test_adapter_ops import *  # noqa: F403
from backends.test_block_ops import *  # noqa: F403
from backends.test_expert_ops import *  # noqa: F403
from backends.test_latent_ops import *  # noqa: F403
from backends.test_state_ops import *  # noqa: F403
from backends.test_stream_ops import *  # noqa: F403
from backends.test_summary_ops import *  # noqa: F403

from support import triton_backends

pytestmark = pytest.mark.triton


@pytest.fixture
def backends(backend):
    return [backend]


@pytest.fixture(params=triton_backends.DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def batch_sizes(request):
    """Only a matmul has tiles of several rows. With three choices a row, these are few pairs, and many."""
    return (4, 44) if "grouped" in request.node.name else (3,)


@pytest.fixture
def attention_tolerance(dtype):
    return triton_backends.attention_tolerance(dtype)

"""Runs the tests that are written for every backend on the Triton kernels."""

import pytest
from ops.test_activation import (  # noqa: F401
    test_add,
    test_each_part_of_a_row_is_activated_as_a_row_is,
    test_gate,
    test_gelu,
    test_other_gated_activations,
    test_soft_cap,
)
from ops.test_embedding import test_stored_audio_replaces_only_the_audio_tokens_of_a_prompt  # noqa: F401
from ops.test_gemm import test_grouped_gemm, test_rows_may_share_their_choices_and_one_that_is_nan_spoils_no_other  # noqa: F401
from ops.test_hyper_connections import *  # noqa: F403
from ops.test_image_positions import *  # noqa: F403
from ops.test_linear_attention import *  # noqa: F403
from ops.test_lora import *  # noqa: F403
from ops.test_mla import *  # noqa: F403
from ops.test_moe import *  # noqa: F403
from ops.test_norm import test_fused_add_layer_norm, test_head_rms_norm  # noqa: F401
from ops.test_paged_attention import test_rope_alone, test_rope_cache_norms_the_heads_as_their_own_op_does  # noqa: F401
from ops.test_sparse_attention import *  # noqa: F403
from ops.test_spec_decode import (  # noqa: F401
    test_draft_block_conv_keeps_each_block_to_itself,
    test_scatter_columns,
    test_select_candidates,
)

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

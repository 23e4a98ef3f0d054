import pytest
import torch
from ops.test_fp8_kv_cache import check_attention, check_mla, check_writes

from support.triton_backends import attention_tolerance
from surefoot.ops.paged_attention import AttentionMask

pytestmark = pytest.mark.triton


def test_the_cache_is_written_as_the_reference_writes_it(backend):
    check_writes(backend)


def test_attention(backend):
    check_attention(backend, [3, 20], AttentionMask(True, 9))


def test_mla(backend):
    check_mla(backend, attention_tolerance(torch.float16))

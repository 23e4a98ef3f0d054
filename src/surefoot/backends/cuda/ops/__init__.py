"""The ops in Triton: a file a topic, with its kernels and then their launchers.

They are batch-invariant for the reasons that the CPU's are: tiles and the order of every sum are fixed by the weights'
shape or by absolute position, never by the batch. Nothing is autotuned, and no float is summed with atomics.

`tl.sum` adds in the order of its tile's layout, which Triton picks from what it knows of the alignment of each load and
store. So a kernel that sums what it loads is not specialized on a stride or an address that depends on the drafts
or the ranks. Nor is any kernel specialized on what varies between steps, which would compile it again.

A parameter named after a field of a group in surefoot/ops/ is that tensor. `NAME_stride` is its first stride, and
`NAME_slice_stride` its second.
"""

from surefoot.backends.cuda.ops.activation import ActivationOps
from surefoot.backends.cuda.ops.all_gather import AllGatherOps
from surefoot.backends.cuda.ops.embedding import EmbeddingOps
from surefoot.backends.cuda.ops.gemm import GemmOps
from surefoot.backends.cuda.ops.hyper_connections import HyperConnectionOps
from surefoot.backends.cuda.ops.image_positions import ImagePositionOps
from surefoot.backends.cuda.ops.input_batch import InputBatchOps
from surefoot.backends.cuda.ops.linear_attention import LinearAttentionOps
from surefoot.backends.cuda.ops.lookup import LookupOps
from surefoot.backends.cuda.ops.lora import LoRAOps
from surefoot.backends.cuda.ops.mla import MLAOps
from surefoot.backends.cuda.ops.moe import MoEOps
from surefoot.backends.cuda.ops.norm import NormOps
from surefoot.backends.cuda.ops.paged_attention import PagedAttentionOps
from surefoot.backends.cuda.ops.sampler import SamplerOps
from surefoot.backends.cuda.ops.sparse_attention import SparseAttentionOps
from surefoot.backends.cuda.ops.spec_decode import SpecDecodeOps


class TritonOps(
    GemmOps,
    NormOps,
    ActivationOps,
    EmbeddingOps,
    PagedAttentionOps,
    ImagePositionOps,
    MLAOps,
    SparseAttentionOps,
    LinearAttentionOps,
    MoEOps,
    HyperConnectionOps,
    LoRAOps,
    SamplerOps,
    InputBatchOps,
    LookupOps,
    SpecDecodeOps,
    AllGatherOps,
):
    pass

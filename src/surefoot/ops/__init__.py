"""Every op, declared once: a file a topic, with each op's contract and its body in plain torch.

The groups of tensors that ops take are int32 unless a comment says otherwise.
"""

from typing import Protocol

from surefoot.ops.activation import ActivationOps
from surefoot.ops.embedding import EmbeddingOps
from surefoot.ops.gemm import GemmOps
from surefoot.ops.hyper_connections import HyperConnectionOps
from surefoot.ops.image_positions import ImagePositionOps
from surefoot.ops.input_batch import InputBatchOps
from surefoot.ops.linear_attention import LinearAttentionOps
from surefoot.ops.lookup import LookupOps
from surefoot.ops.lora import LoRAOps
from surefoot.ops.mla import MLAOps
from surefoot.ops.moe import MoEOps
from surefoot.ops.norm import NormOps
from surefoot.ops.paged_attention import PagedAttentionOps
from surefoot.ops.sampler import SamplerOps
from surefoot.ops.sparse_attention import SparseAttentionOps
from surefoot.ops.spec_decode import SpecDecodeOps


class Ops(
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
    Protocol,
):
    """Each op is queued on the stream or recorded, and writes into tensors that it is given.

    Ops are batch-invariant: a row's result never depends on the other rows, their number or the threads. `live` is a
    tensor of one count, read when the op runs: the rows past it are padding. Activations are float32, but for
    those that only GEMMs read: a norm, `act_and_mul` and `paged_attention` may write these in `Weight.input_dtype`.

    A backend matches this protocol and never inherits it, or a missing kernel would run the torch body in silence.
    """


class ReferenceOps(Ops):
    """The torch bodies, which compute at once. Kernels are tested against them. A `Weight` is laid out in rows.

    The three attention ops are batch-invariant here too, so they can serve: each token is computed alone, on shapes
    that its position sets.
    """


OP_NAMES = [name for name in dir(Ops) if not name.startswith("_")]

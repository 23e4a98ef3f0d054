"""The ops that a device provides, by topic. Their groups of tensors are int32 unless a comment says otherwise."""

from typing import Protocol

from surefoot.ops.activation import RowwiseOps
from surefoot.ops.embedding import AudioOps
from surefoot.ops.gemm import MatmulOps
from surefoot.ops.hyper_connections import StreamOps
from surefoot.ops.input_batch import RequestOps
from surefoot.ops.linear_attention import StateOps
from surefoot.ops.lora import LoRAOps
from surefoot.ops.mla import LatentOps
from surefoot.ops.moe import ExpertOps
from surefoot.ops.paged_attention import AttentionOps
from surefoot.ops.sparse_attention import SummaryOps
from surefoot.ops.spec_decode import BlockOps


class Ops(
    MatmulOps,
    RowwiseOps,
    AttentionOps,
    LatentOps,
    ExpertOps,
    StateOps,
    StreamOps,
    SummaryOps,
    LoRAOps,
    RequestOps,
    BlockOps,
    AudioOps,
    Protocol,
):
    """Each op is queued on the stream or recorded, and writes into tensors that it is given.

    A row's result never depends on the other rows, their number or the threads. `live` is a tensor of one count,
    read when the op runs: the rows past it are padding. Activations are float32.
    """


OP_NAMES = [name for name in dir(Ops) if not name.startswith("_")]

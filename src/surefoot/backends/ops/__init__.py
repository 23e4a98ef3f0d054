"""The ops that a device provides, by topic. Their groups of tensors are int32 unless a comment says otherwise."""

from typing import Protocol

from surefoot.backends.ops.adapters import AdapterOps
from surefoot.backends.ops.attention import AttentionOps
from surefoot.backends.ops.audio import AudioOps
from surefoot.backends.ops.blocks import BlockOps
from surefoot.backends.ops.experts import ExpertOps
from surefoot.backends.ops.latent import LatentOps
from surefoot.backends.ops.matmul import MatmulOps
from surefoot.backends.ops.requests import RequestOps
from surefoot.backends.ops.rowwise import RowwiseOps
from surefoot.backends.ops.state import StateOps
from surefoot.backends.ops.streams import StreamOps
from surefoot.backends.ops.summaries import SummaryOps


class Ops(
    MatmulOps,
    RowwiseOps,
    AttentionOps,
    LatentOps,
    ExpertOps,
    StateOps,
    StreamOps,
    SummaryOps,
    AdapterOps,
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

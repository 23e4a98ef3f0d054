"""Every op in plain torch, computed at once. Kernels are tested against these."""

from surefoot.ops.reference.adapter_ops import LoRAOps
from surefoot.ops.reference.attention_ops import AttentionOps
from surefoot.ops.reference.audio_ops import AudioOps
from surefoot.ops.reference.block_ops import BlockOps
from surefoot.ops.reference.expert_ops import ExpertOps
from surefoot.ops.reference.latent_ops import LatentOps
from surefoot.ops.reference.matmul_ops import MatmulOps
from surefoot.ops.reference.request_ops import RequestOps
from surefoot.ops.reference.rowwise_ops import RowwiseOps
from surefoot.ops.reference.sampling import SamplingOps
from surefoot.ops.reference.state_ops import StateOps
from surefoot.ops.reference.stream_ops import StreamOps
from surefoot.ops.reference.summary_ops import SummaryOps


class ReferenceOps(
    MatmulOps,
    RowwiseOps,
    AttentionOps,
    ExpertOps,
    LatentOps,
    StateOps,
    StreamOps,
    SummaryOps,
    LoRAOps,
    RequestOps,
    SamplingOps,
    BlockOps,
    AudioOps,
):
    """A `Weight`'s data is the plain matrix."""

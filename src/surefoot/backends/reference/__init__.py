"""Every op in plain torch, computed at once. Kernels are tested against these."""

from surefoot.backends.reference.adapter_ops import AdapterOps
from surefoot.backends.reference.attention_ops import AttentionOps
from surefoot.backends.reference.audio_ops import AudioOps
from surefoot.backends.reference.block_ops import BlockOps
from surefoot.backends.reference.expert_ops import ExpertOps
from surefoot.backends.reference.latent_ops import LatentOps
from surefoot.backends.reference.matmul_ops import MatmulOps
from surefoot.backends.reference.request_ops import RequestOps
from surefoot.backends.reference.rowwise_ops import RowwiseOps
from surefoot.backends.reference.sampling import SamplingOps
from surefoot.backends.reference.state_ops import StateOps
from surefoot.backends.reference.stream_ops import StreamOps
from surefoot.backends.reference.summary_ops import SummaryOps


class ReferenceOps(
    MatmulOps,
    RowwiseOps,
    AttentionOps,
    ExpertOps,
    LatentOps,
    StateOps,
    StreamOps,
    SummaryOps,
    AdapterOps,
    RequestOps,
    SamplingOps,
    BlockOps,
    AudioOps,
):
    """A `Weight`'s data is the plain matrix."""

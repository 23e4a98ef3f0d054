"""The choices of `--attention-backend`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from surefoot.backends.buffers import AttentionMask, PagedCache, StepLayout
from surefoot.backends.interface import Ops
from surefoot.backends.reference import ReferenceOps
from surefoot.backends.support import CaptureSupport, Support


@dataclass(frozen=True)
class AttentionBackend:
    support: CaptureSupport
    attend: Callable[[Tensor, PagedCache, StepLayout, Tensor, float, AttentionMask, Tensor], None]


def attention_backend(name: str, ops: Ops) -> AttentionBackend:
    # The reference reads lengths and positions on the host.
    level, provider = {"native": (Support.ALWAYS, ops), "torch": (Support.NEVER, ReferenceOps())}[name]
    return AttentionBackend(CaptureSupport(level, f"{name} attention"), provider.attention)

"""The choices of `--attention-backend`."""

from dataclasses import dataclass

from surefoot.backends.ops import Ops
from surefoot.backends.reference import ReferenceOps
from surefoot.backends.support import CaptureSupport, Support


@dataclass(frozen=True)
class AttentionBackend:
    support: CaptureSupport
    ops: Ops  # For `attention`, `latent_attention` and `sparse_attention`.


def attention_backend(name: str, ops: Ops) -> AttentionBackend:
    # The reference reads lengths and positions on the host.
    choices: dict[str, tuple[Support, Ops]] = {
        "native": (Support.ALWAYS, ops),
        "torch": (Support.NEVER, ReferenceOps()),
    }
    level, provider = choices[name]
    return AttentionBackend(CaptureSupport(level, f"{name} attention"), provider)

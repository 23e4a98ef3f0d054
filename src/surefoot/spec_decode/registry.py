"""The model drafters. A new one is a file beside this, a line here, and a row of `config.speculative.METHODS`."""

import logging
from dataclasses import replace
from typing import NamedTuple

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.files import locate
from surefoot.checkpoint.overrides import Overrides
from surefoot.config.speculative import METHODS, SpeculativeConfig
from surefoot.errors import ConfigError
from surefoot.models.loader import DummySource
from surefoot.models.registry import open_checkpoint
from surefoot.spec_decode.chain import Eagle3Spec, MtpSpec, has_mtp_tensors
from surefoot.spec_decode.dflash import DFlashSpec
from surefoot.spec_decode.draft_model import DraftModelSpec
from surefoot.spec_decode.drafter import PICK_ANOTHER, DrafterSpec, Target, UnsupportedDrafterError

_log = logging.getLogger(__name__)

DRAFTERS: dict[str, type[DrafterSpec]] = {
    "draft_model": DraftModelSpec,
    "dflash": DFlashSpec,
    "dspark": DFlashSpec,
    "mtp": MtpSpec,
    "eagle3": Eagle3Spec,
}
# In the architecture or the speculators_model_type of drafters that vLLM has, and none of those above reads.
_OTHER_KINDS = ("eagle", "medusa", "speculator", "mtp", "assistant", "dflash", "dspark")


class Opened(NamedTuple):
    spec: DrafterSpec | None = None
    unsupported: SpeculativeConfig | None = None  # A model drafter that was passed over.


def choose_drafter(config: SpeculativeConfig, target: Target, revision: str | None) -> Opened:
    """The model drafter that was named, or by default the target's own MTP. `revision` is the target's."""
    source, named = target.source, config.model is not None
    if not named:
        if config.method or isinstance(source, DummySource) or not has_mtp_tensors(source.checkpoint):
            return Opened()
        _ = source.shape_only  # So that a fault in the target's own tensors is not blamed on the drafter.
        config = replace(config, method="mtp", model=source.name, revision=revision)
    try:
        return Opened(open_drafter(config, target))
    except ConfigError as error:
        if named and not isinstance(error, UnsupportedDrafterError):
            raise
        cause = str(error).removesuffix(PICK_ANOTHER).strip()
        _log.warning("drafter: %s Only a lookup will draft. The replies are the same.", cause)
        return Opened(unsupported=config)


def open_drafter(config: SpeculativeConfig, target: Target) -> DrafterSpec:
    assert config.model is not None
    own = target.source.checkpoint
    overrides = Overrides(own.overrides.config) if config.model == own.name else None
    checkpoint = open_checkpoint(locate(config.model, config.revision, own.files.access), True, overrides)
    method = _method_of(checkpoint, config.method, target)
    return DRAFTERS[method](replace(config, method=method), checkpoint, target)


def _method_of(checkpoint: Checkpoint, asked: str | None, target: Target) -> str:
    """A checkpoint that declares no method is a whole model: a draft model, or one that holds a drafter."""
    method = next(filter(None, (spec.declared_method(checkpoint, target) for spec in DRAFTERS.values())), None)
    kind = str(checkpoint.config.raw("speculators_model_type") or checkpoint.config.raw("architectures"))
    if method is None and any(each in kind.lower() for each in _OTHER_KINDS):
        raise UnsupportedDrafterError(
            f"{checkpoint.name} is a drafter of the kind {kind:.80}, which is not supported. {PICK_ANOTHER}"
        )
    method = method or (asked if asked and METHODS[asked].in_target else "draft_model")
    if asked not in (None, method):
        article = "an" if method.startswith("e") else "a"
        raise ConfigError(
            f"The method is {asked}, but the config of {checkpoint.name} is that of {article} {method}. Use that one."
        )
    return method

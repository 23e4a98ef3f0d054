"""The drafting methods. A new one is a file beside this, a line here, and a row of `config.speculative.METHODS`."""

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.speculative import METHODS, SpeculativeConfig
from surefoot.errors import ConfigError
from surefoot.spec_decode.dflash import DFlashSpec
from surefoot.spec_decode.draft_model import DraftModelSpec
from surefoot.spec_decode.drafter import DrafterSpec, Target
from surefoot.spec_decode.ngram import NgramSpec

DRAFTERS: dict[str, type[DrafterSpec]] = {
    "ngram": NgramSpec,
    "draft_model": DraftModelSpec,
    "dflash": DFlashSpec,
    "dspark": DFlashSpec,
}


def open_drafter(config: SpeculativeConfig, target: Target) -> DrafterSpec:
    method, checkpoint = config.method, None
    if config.model is not None:
        checkpoint = Checkpoint.open(config.model, config.revision, only_drafts=True)
        method = _method_of(checkpoint, config.method, target)
    assert method is not None
    return DRAFTERS[method](config, checkpoint, target)


def _method_of(checkpoint: Checkpoint, asked: str | None, target: Target) -> str:
    """A checkpoint that declares no method is a whole model: a draft model, or one that holds a drafter."""
    method = next(filter(None, (spec.declared_method(checkpoint, target) for spec in DRAFTERS.values())), None)
    method = method or (asked if asked and METHODS[asked].in_target else "draft_model")
    if asked not in (None, method):
        raise ConfigError(
            f"The method is {asked}, but the config of {checkpoint.name} is that of a {method}. Use that one."
        )
    return method

"""The drafter that `speculative_config` names: checked against the target before any weights load, then built."""

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.keys import report_unread
from surefoot.config.graphs import GraphSettings
from surefoot.config.speculative import MAX_DRAFTS, SpeculativeConfig
from surefoot.errors import ConfigError
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.program import Program
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder
from surefoot.models.dflash.backbone import dense_backbone
from surefoot.models.dflash.config import (
    BlockDrafterConfig,
    is_block_drafter,
    read_block_drafter,
    refuse_drafter_side_files,
)
from surefoot.models.dflash.model import BackboneBuilder, BlockDrafterModel
from surefoot.models.loader import ModelSource, Placement, WeightSource
from surefoot.models.registry import family_of
from surefoot.runner.io import Drafter
from surefoot.runner.model_program import draft_model_program
from surefoot.scheduler.drafting import DrafterTraits
from surefoot.spec_decode.costs import DrafterCost
from surefoot.spec_decode.dflash import BlockDrafter
from surefoot.spec_decode.draft_model import DraftModelDrafter, draft_model_shapes
from surefoot.spec_decode.ngram import NgramDrafter
from surefoot.tokenizer.tokenizer import Tokenizer

_REMEDY = "Pick a drafter made for this target, or use the ngram method."


class DrafterSource:
    """Prompt lookup as it stands. The drafters with weights extend it."""

    source: WeightSource | None = None
    model_config: object = None
    weight_bytes = 0
    # Both are known once it has been loaded.
    traits = DrafterTraits(may_pass=True)
    effort = DrafterCost()

    def __init__(self, config: SpeculativeConfig, default_drafts: int | None = None) -> None:
        num_drafts = config.num_speculative_tokens or default_drafts
        if num_drafts is None:
            raise ConfigError(f"speculative_config needs num_speculative_tokens, an integer from 1 to {MAX_DRAFTS}.")
        self.config = config
        self.num_drafts = num_drafts

    def load(self, placement: Placement, target: Decoder) -> Decoder | BlockDrafterModel | None:
        """Comes before the target's buffers are allocated, as it may tap the target."""
        return None

    def build(self, target: Program, settings: GraphSettings) -> Drafter:
        return NgramDrafter(self.config, self.num_drafts, target.buffers, settings)


class _DraftModelSource(DrafterSource):
    source: ModelSource

    def __init__(
        self, config: SpeculativeConfig, source: ModelSource, target: ModelSource, tokenizer: Tokenizer
    ) -> None:
        super().__init__(config)
        _require_equal(
            "a vocabulary of {:,} tokens", source, source.config.vocab_size, target, target.config.vocab_size
        )
        own, targets = (
            {token_id: token for token, token_id in each.vocabulary().items()}
            for each in (Tokenizer.open(source.name, config.revision), tokenizer)
        )
        # Fine-tunes add a few special tokens in spare ids, which does no harm.
        for token_id in sorted(own.keys() & targets.keys()):
            if own[token_id] != targets[token_id]:
                raise ConfigError(
                    f"The drafter {source.name} has another vocabulary: its token {token_id} is {own[token_id]!r} "
                    f"where the target {target.name} has {targets[token_id]!r}. {_REMEDY}"
                )
        self.source, self._target = source, target
        self.model_config = source.config
        self.weight_bytes = source.weight_bytes

    def load(self, placement: Placement, target: Decoder) -> Decoder:
        self._model = self.source.load(placement, self.config.attention_backend)
        self.weight_bytes = self.source.weight_bytes
        self.effort = DrafterCost(self.weight_bytes / self._target.weight_bytes)
        self.traits = DrafterTraits(may_lag=True, has_state=bool(self._model.needs.states))
        return self._model

    def build(self, target: Program, settings: GraphSettings) -> Drafter:
        program = draft_model_program(self._model, target.buffers, draft_model_shapes(target.buffers.capacity))
        return DraftModelDrafter(GraphRunner("drafter", program, settings))


class _BlockSource(DrafterSource):
    source: WeightSource

    def __init__(
        self,
        config: SpeculativeConfig,
        source: WeightSource,
        block: BlockDrafterConfig,
        backbone: BackboneBuilder,
        target: ModelSource,
    ) -> None:
        layers = target.config.num_layers
        self._block, self._backbone = block, backbone
        _require_method(config, source.name, block.method)
        super().__init__(config, min(block.most_drafts, MAX_DRAFTS))
        _require_equal("vocab_size {:,}", source, block.decoder.vocab_size, target, target.config.vocab_size)
        _require_equal(
            "a target hidden_size of {:,}", source, block.target_hidden_size, target, target.config.hidden_size
        )
        _require_equal("num_target_layers {:,}", source, block.num_target_layers or layers, target, layers)
        if self.num_drafts > block.most_drafts:
            raise ConfigError(
                f"num_speculative_tokens is {self.num_drafts}, but {source.name} was trained to draft "
                f"{block.most_drafts} (block_size {block.block_size}). Give that many or fewer."
            )
        self.source, self._target = source, target
        self.model_config = block
        self.weight_bytes = source.tally(lambda scope: self._build(scope, target.shape_only))[1].bytes

    def load(self, placement: Placement, target: Decoder) -> BlockDrafterModel:
        self._aux_hidden_states = target.tap(self._block.aux_layers)
        with self.source.scope(placement, self.config.attention_backend) as scope:
            self._model = self._build(scope, target)
        self.traits = DrafterTraits(shares_out=self.config.enable_adaptive_verification and self._block.confidence_head)
        read = self.weight_bytes
        if (head := target.lm_head.vocabulary) is self._model.lm_head.vocabulary:
            read += head.weight.data.nbytes * placement.ranks.size
        self.effort = DrafterCost(read / self._target.weight_bytes, self._model.block_rows)
        return self._model

    def build(self, target: Program, settings: GraphSettings) -> Drafter:
        return BlockDrafter(self._model, target, self._aux_hidden_states, settings, self.traits.shares_out)

    def _build(self, scope: Scope, target: Decoder) -> BlockDrafterModel:
        return BlockDrafterModel(scope, self._block, self._backbone, target, self.num_drafts)


def open_drafter(config: SpeculativeConfig, dtype: str, target: ModelSource, tokenizer: Tokenizer) -> DrafterSource:
    if config.model is None:
        return DrafterSource(config)
    checkpoint = Checkpoint.open(config.model, config.revision, only_drafts=True)
    if is_block_drafter(checkpoint.config):
        refuse_drafter_side_files(checkpoint)
        block = read_block_drafter(checkpoint.config, target.config.num_layers)
        source = WeightSource(checkpoint, dtype, config.quantization)
        report_unread(checkpoint.name, checkpoint.config)
        return _BlockSource(config, source, block, dense_backbone, target)
    if config.method == "dspark":
        own = family_of(checkpoint).drafters.get("dspark")
        if own and (inner := own.read_config(checkpoint.config)):
            source = WeightSource(checkpoint, dtype, config.quantization, own.weights_mapper)
            return _BlockSource(config, source, inner, own.build, target)
        raise ConfigError(
            f"The method is dspark, but {checkpoint.name} is no DSpark drafter and holds none. "
            "Give one as speculative_config's model, or use another method."
        )
    _require_method(config, checkpoint.name, "draft_model")
    return _DraftModelSource(config, ModelSource(checkpoint, dtype, config.quantization), target, tokenizer)


def _require_method(config: SpeculativeConfig, name: str, method: str) -> None:
    if config.method not in (None, method):
        raise ConfigError(
            f"The method is {config.method}, but the config of {name} is that of a {method}. Use that one."
        )


def _require_equal(what: str, drafter: WeightSource, drafters: int, target: WeightSource, targets: int) -> None:
    if drafters != targets:
        raise ConfigError(
            f"The drafter {drafter.name} has {what.format(drafters)} and the target {target.name} has {targets:,}. "
            + _REMEDY
        )

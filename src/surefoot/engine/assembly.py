"""Start-up: from options to a runner with its graphs captured."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from surefoot.backends.devices import open_backend
from surefoot.backends.interface import Backend
from surefoot.backends.needs import Scratch
from surefoot.checkpoint import Checkpoint, Tokenizer
from surefoot.engine import sizing
from surefoot.engine.drafter_source import DrafterSource, open_drafter
from surefoot.engine.drafting import Drafting
from surefoot.engine.fingerprint import fingerprint
from surefoot.engine.loading import DummySource, ModelSource
from surefoot.engine.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.limits import Capacity
from surefoot.graphs.program import Program
from surefoot.models.decoder import Decoder
from surefoot.runner.model_program import target_program
from surefoot.runner.runner import Runner
from surefoot.runner.scoring import PromptScorer
from surefoot.speculation.costs import RowCurve, StepCosts
from surefoot.speculation.policy import DraftPolicy

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    runner: Runner
    drafting: Drafting | None
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    idle_blocks: int
    fingerprint: str


def assemble(options: EngineOptions, tap_ids: Sequence[int]) -> Parts:
    backend = open_backend(options.device)
    try:
        return _assemble(options, tap_ids, backend)
    except BaseException:
        backend.close()
        raise


def _assemble(options: EngineOptions, tap_ids: Sequence[int], backend: Backend) -> Parts:
    speculation = options.speculation
    if tap_ids and (speculation or options.enable_prefix_caching):
        raise ConfigError("Taps are recorded only without a drafter and without prefix caching.")
    source = DummySource if options.load_format == "dummy" else ModelSource
    target = source(Checkpoint.open(options.model, options.revision), options.dtype, options.quantization)
    tokenizer_revision = None if options.tokenizer else options.revision
    tokenizer = Tokenizer.open(options.tokenizer or options.model, tokenizer_revision, options.chat_template)
    drafter = open_drafter(speculation, options.dtype, target, tokenizer) if speculation else None

    context = sizing.context_length(options, target)
    spare = sizing.spare_bytes(
        target, drafter.weight_bytes if drafter else 0, backend.available_bytes(options.gpu_memory_utilization)
    )
    model = target.load(backend, options.attention_backend, context)
    draft_model = drafter.load(backend, model, context) if drafter else None
    taps = model.tap(tap_ids) if tap_ids else None
    models = [model, draft_model] if draft_model else [model]
    step_tokens = options.max_num_batched_tokens or backend.step_tokens
    requests, num_drafts = min(options.max_num_seqs, step_tokens), drafter.num_drafts if drafter else 0
    if not backend.commits_lazily:
        spare -= sizing.buffer_bytes(models, step_tokens, requests, num_drafts, context, target.config.vocab_size)
    state = sizing.state_size(models, requests, num_drafts, options.enable_prefix_caching, spare)
    cache = sizing.cache_size(options, backend, models, context, max(0, spare - state.total_bytes), target.weight_bytes)
    capacity = Capacity(
        max_requests=state.requests,
        max_tokens=step_tokens,
        max_model_len=cache.max_model_len,
        vocab_size=target.config.vocab_size,
        block_size=options.block_size,
        num_blocks=cache.blocks,
        num_drafts=num_drafts,
        num_snapshots=state.snapshots,
        drafts_vary=speculation is not None and speculation.enable_adaptive_verification,
    )
    _log.info(
        "loaded %s in %s on %s (%s); the cache holds %s tokens in up to %.2f GiB",
        options.model,
        options.quantization if target.bits else str(target.dtype).removeprefix("torch."),
        backend.device.type,
        backend.description,
        f"{cache.blocks * options.block_size:,}",
        cache.total_bytes / 2**30,
    )
    tokenizer_eos = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
    runner = _runner(options, model, target_program(model, backend, capacity, options.max_logprobs), drafter, taps)
    return Parts(
        runner=runner,
        drafting=_drafting(runner, model, drafter) if drafter else None,
        tokenizer=tokenizer,
        eos_token_ids=target.checkpoint.eos_token_ids.union(tokenizer_eos),
        sampling_defaults=target.checkpoint.sampling_defaults if options.generation_config == "auto" else {},
        idle_blocks=cache.idle_blocks,
        fingerprint=fingerprint(options, target, backend),
    )


def _runner(
    options: EngineOptions, model: Decoder, program: Program, drafter: DrafterSource | None, taps: Scratch | None
) -> Runner:
    target = GraphRunner("target", program, options.graphs)
    scorer = PromptScorer(model, program.buffers)
    if drafter is None:
        return Runner(target, scorer, None, taps)
    return Runner(
        target, scorer, drafter.build(program, replace(options.graphs, enforce_eager=drafter.config.enforce_eager))
    )


def _drafting(runner: Runner, model: Decoder, drafter: DrafterSource) -> Drafting:
    policy = None
    if runner.capacity.drafts_vary:
        lengths = runner.graph_runners[0].decode_lens or range(1, drafter.num_drafts + 2)
        costs = StepCosts(RowCurve.profile(runner.backend, model.lm_head), drafter.effort)
        policy = DraftPolicy(costs, [length - 1 for length in lengths])
        if drafter.effort.share and not policy.could_pay(1, drafter.num_drafts):
            _log.warning(
                "drafter: a pass of it reads %.0f%% of what the target does, so its drafts cannot pay and none will be "
                "made. Use a smaller one, or set enable_adaptive_verification to false.",
                100 * drafter.effort.share,
            )
    return Drafting(runner.capacity, policy, drafter.traits)

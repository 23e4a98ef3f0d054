"""Start-up, step by step: from options to a model runner with its graphs captured."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from surefoot.backends.devices import open_backend
from surefoot.backends.interface import Backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.files import HubAccess, locate
from surefoot.checkpoint.overrides import Overrides
from surefoot.config.options import FP8_KV_CACHE, OF_THE_MODELS_DTYPE, EngineOptions
from surefoot.distributed.sharding import Ranks
from surefoot.engine import agreement, memory
from surefoot.engine.driver import Driver, Executor
from surefoot.engine.encoders import Encoders, add_vision_tower
from surefoot.engine.fingerprint import fingerprint, vision_digest, weights_digest
from surefoot.engine.kv_cache_dtype import choose_fp8_caches
from surefoot.engine.launcher import DriverGroup
from surefoot.engine.lora import LoRAReader
from surefoot.engine.messages import WeightsIdentity
from surefoot.engine.weight_update import WeightUpdater
from surefoot.errors import CaptureError, ConfigError
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.limits import Capacity
from surefoot.host.memory import release_freed_memory
from surefoot.layers.lora import LoRABank
from surefoot.layers.rope import settle_longrope
from surefoot.models.decoder import Decoder
from surefoot.models.loader import DummySource, ModelSource, Placement
from surefoot.models.registry import open_checkpoint
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.multimodal.image.config import ImageConfig
from surefoot.ops.needs import Scratch
from surefoot.runner.model_program import target_program
from surefoot.runner.model_runner import ModelRunner
from surefoot.runner.prompt_logprobs import PromptLogprobsRunner
from surefoot.scheduler.drafting import Drafting, LookupDrafts, ModelDrafts, room_in_graphs
from surefoot.scheduler.encoder_cache import EncoderTraits
from surefoot.scheduler.stats import DrafterStats
from surefoot.spec_decode.acceptance import Idle
from surefoot.spec_decode.costs import RowCurve, StepCosts
from surefoot.spec_decode.drafter import DrafterSpec, LoadedModel, Target
from surefoot.spec_decode.lookup import LookupPolicy
from surefoot.spec_decode.policy import DraftPolicy
from surefoot.spec_decode.registry import Opened, choose_drafter
from surefoot.tokenizer.opening import open_tokenizer
from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    """What a start gives the core."""

    runner: Executor
    ranks: Ranks
    drafting: Drafting | None  # Only on rank 0, which makes the choices that depend on timing.
    loras: LoRAReader
    tokenizer: Tokenizer
    audio: AudioConfig | None
    images: ImageConfig | None
    no_images_reason: str | None
    encoders: dict[str, EncoderTraits]
    eos_token_ids: frozenset[int]
    idle_blocks: memory.Blocks
    block_bytes: memory.Blocks
    checkpoint: Checkpoint
    dtype: str
    identity: WeightsIdentity
    weight_updater: WeightUpdater


def start_engine(options: EngineOptions, aux_layers: Sequence[int]) -> Parts:
    """On rank 0, which starts the workers of its node."""
    if aux_layers and (options.speculation or options.enable_prefix_caching):
        raise ConfigError("Aux hidden states are recorded only without a drafter and without prefix caching.")
    with ExitStack() as on_failure:
        backend = open_backend(options.device, options.local_ranks, options.threads)
        on_failure.callback(backend.close)
        sources = Sources(options)
        ranks = DriverGroup(options, backend) if options.tensor_parallel_size > 1 else Ranks()
        on_failure.callback(ranks.close)
        try:
            parts = start_rank(backend, ranks, sources, aux_layers)
        except CaptureError:
            if ranks.lost:  # The self-checks have then compared the results of aborted all-gathers.
                raise ranks.lost from None
            raise
        on_failure.pop_all()
    return parts


class Sources:
    """The configs and the tokenizer, opened: all that can be refused without the weights."""

    def __init__(self, options: EngineOptions) -> None:
        source = DummySource if options.load_format == "dummy" else ModelSource
        self.options = options
        access = HubAccess(options.download_dir, options.hf_token)
        checkpoint = open_checkpoint(locate(options.model, options.revision, access), overrides=_overrides(options))
        self.target = source(checkpoint, options.dtype, options.quantization)
        for name in OF_THE_MODELS_DTYPE:
            options.require_dtype(name, str(self.target.dtype).removeprefix("torch."))
        self.tokenizer = open_tokenizer(options, checkpoint.files)
        Ranks.require_heads(self.target.config.num_attention_heads, options.tensor_parallel_size)
        self.context = memory.context_length(options, self.target)
        if options.most_media("audio") == 0:
            self.target.leave_out_audio_encoder()
        self.no_images_reason = add_vision_tower(options, self.target)
        target, speculation = Target(self.target, self.tokenizer, options.dtype), options.speculation
        self.drafter = choose_drafter(speculation, target, options.revision) if speculation else Opened()


def _overrides(options: EngineOptions) -> Overrides:
    """Only node 0 makes requests, so the others need not have the folder of `generation_config`."""
    source = "auto" if options.node_rank else options.generation_config
    return Overrides(options.json("hf_overrides"), source, options.json("override_generation_config"))


def start_rank(backend: Backend, ranks: Ranks, sources: Sources, aux_layers: Sequence[int] = ()) -> Parts:
    """On every rank, at the same time."""
    options, target, drafter, tokenizer = sources.options, sources.target, sources.drafter.spec, sources.tokenizer
    target.require_backend(backend)
    if drafter:
        drafter.weights.require_backend(backend)
    agreement.require_same_settings(ranks, options, backend, target, drafter)

    # Load the weights.
    available = backend.available_bytes(options.gpu_memory_utilization)

    def spare_bytes(drafter: DrafterSpec | None) -> int:
        return memory.spare_bytes(target, drafter.weight_bytes if drafter else 0, available, options)

    # Refuses a model that cannot fit before it loads. Only loading shows whether a stored head is kept.
    is_optional = options.speculation is not None and options.speculation.model is None
    memory.require_room_for_rope(target, sources.context, spare_bytes(None if is_optional else drafter))
    bank = LoRABank(backend, options.max_loras, options.max_lora_rank, target.dtype) if options.enable_lora else None
    placement = Placement(backend, ranks, sources.context)
    model = target.load(placement, options.attention_backend, bank)
    if options.kv_cache_dtype == FP8_KV_CACHE:
        choose_fp8_caches(target.name, model.needs, ranks)
    draft_model = drafter.load(placement, model) if drafter and not is_optional else None
    models: list[LoadedModel] = [model, draft_model] if draft_model else [model]
    encoders = Encoders(models, backend, sources.context, model.needs.token_bytes * ranks.size * 8 // target.usual_bits)
    taken = (bank.total_bytes if bank else 0) + model.needs.rope_bytes + encoders.buffer_bytes
    if drafter and is_optional:  # The target's own MTP, which has no encoder.
        fits = memory.has_room_for(options, backend, target, model, drafter, spare_bytes(None) - taken)
        drafter = drafter if all(ranks.exchange(fits)) else None
        draft_model = drafter.load(placement, model) if drafter else None
    if draft_model and options.kv_cache_dtype == FP8_KV_CACHE:
        choose_fp8_caches("The drafter", draft_model.needs, ranks)
    agreement.require_same_weights(ranks, target, drafter)
    checksums = agreement.every_checksum(ranks, target)
    aux_hidden_states = model.capture_aux_hidden_states(aux_layers) if aux_layers else None

    # Size the KV cache from the memory that they leave.
    spare = spare_bytes(drafter) - taken - (draft_model.needs.rope_bytes if draft_model else 0)
    plan = memory.plan(options, backend, target, model, drafter, spare)
    for warning in plan.warnings:
        _log.warning("%s", warning)
    capacity = agreement.smallest_capacity(ranks, plan.capacity)
    _log.info(
        "loaded %s in %s on %s (%s)%s; %s",
        options.model,
        target.formats,
        backend.device.type,
        backend.description,
        f", as one of {ranks.size} ranks" * (ranks.size > 1),
        memory.describe(capacity, plan.block_bytes, fp8=bool(model.needs.fp8_caches)),
    )
    if backend.placement:
        _log.info("the kernels' threads%s are %s", " of this rank" * (ranks.size > 1), backend.placement)
    rope_factors = _choose_rope_factors(models, capacity.max_model_len)

    # Allocate the buffers, and capture and check the graphs.
    runner = _model_runner(options, backend, model, drafter, capacity, aux_hidden_states, encoders)
    release_freed_memory()  # The check has copied the buffers.
    end_ids = (tokenizer.eos_token_id, *map(tokenizer.token_id, target.family.end_tokens))

    def identify(options: EngineOptions, checksums: list[tuple[str, int]]) -> WeightsIdentity:
        own = fingerprint(options, target, backend, checksums, rope_factors, model.needs.fp8_caches)
        return WeightsIdentity(weights_digest(checksums), vision_digest(target, checksums), own)

    return Parts(
        runner=Driver(runner, ranks) if isinstance(ranks, DriverGroup) else runner,
        ranks=ranks,
        drafting=_drafting(sources, runner, model, drafter) if ranks.tp_rank == 0 else None,
        loras=LoRAReader(target, bank),
        tokenizer=tokenizer,
        audio=encoders.audio,
        images=target.config.vision.images if target.config.vision else None,
        no_images_reason=sources.no_images_reason,
        encoders=encoders.traits,
        eos_token_ids=target.checkpoint.eos_token_ids.union(each for each in end_ids if each is not None),
        idle_blocks=plan.idle_blocks,
        block_bytes=plan.block_bytes,
        checkpoint=target.checkpoint,
        dtype=str(target.dtype).removeprefix("torch."),
        identity=identify(options, checksums),
        # Updated weights are no dummies.
        weight_updater=WeightUpdater(
            runner,
            ranks,
            target,
            drafter.weights if drafter else None,
            partial(identify, replace(options, load_format="auto")),
        ),
    )


def _choose_rope_factors(models: Sequence[LoadedModel], context: int) -> str | None:
    """Which of `longrope`'s sets the target has, if any. A draft model goes by the same context."""
    scaling, *_ = [settle_longrope(model.rope_tables, context) for model in models if isinstance(model, Decoder)]
    if scaling is None:
        return None
    name, limit = "long_factor" if scaling.is_long else "short_factor", scaling.original_positions
    other = f"; a max_model_len of {limit} or less takes short_factor, which suits short prompts better"
    _log.info("longrope: every request uses %s, as the context is %d tokens%s", name, context, other * scaling.is_long)
    return name


def _model_runner(
    options: EngineOptions,
    backend: Backend,
    model: Decoder,
    spec: DrafterSpec | None,
    capacity: Capacity,
    aux_hidden_states: Scratch | None,
    encoders: Encoders,
) -> ModelRunner:
    settings, speculation = options.graphs, options.speculation
    if model.loras:
        model.loras.load_noise()
    lookup = speculation.lookup(beside_model=spec is not None) if speculation else None
    program = target_program(model, backend, capacity, options.max_logprobs, lookup)
    target = GraphRunner("target", program, settings)
    drafter = None
    if spec:
        settings = replace(settings, enforce_eager=spec.config.enforce_eager)
        drafter = spec.build(GraphRunner("drafter", spec.allocate(program), settings))
    prompt_logprobs = PromptLogprobsRunner(model, program.buffers)
    runner = ModelRunner(target, prompt_logprobs, drafter, model.loras, aux_hidden_states, encoders.runners)
    for graphs in runner.graph_runners:
        encoders.attach(graphs)
    return runner


def _drafting(sources: Sources, runner: ModelRunner, model: Decoder, spec: DrafterSpec | None) -> Drafting | None:
    if (config := sources.options.speculation) is None:
        _log.info("speculation: nothing will draft, as the method is none")
        return None
    capacity, lookup, drafter, not_loaded = runner.capacity, None, None, None
    head = model.lm_head.vocabulary.weight
    curve = RowCurve.profile(runner.backend, head, spec is None) if capacity.drafts_vary else None
    target = runner.graph_runners[0]
    choices = [length - 1 for length in target.decode_lens or range(1, capacity.num_drafts + 2)]
    if settings := config.lookup(beside_model=spec is not None):
        method = "ngram" if config.method == "ngram" else "suffix"
        lookup = LookupDrafts(method, settings, LookupPolicy(curve, choices, settings.least_chance) if curve else None)
    if spec:
        if policy := DraftPolicy(StepCosts(curve, spec.cost), choices) if curve else None:
            policy.warn_if_futile()
        drafter = ModelDrafts(str(spec.config.method), spec.weights.name, spec.traits(capacity), policy)
    elif wanted := sources.drafter.unsupported or (sources.drafter.spec and sources.drafter.spec.config):
        reason = Idle.UNSUPPORTED if sources.drafter.unsupported else Idle.NO_MEMORY
        not_loaded = DrafterStats(wanted.method or "unknown", wanted.model, False, reason, None)
    graph_room = room_in_graphs(capacity, choices, target.has_graph) if capacity.drafts_vary else None
    drafting = Drafting(capacity, lookup, drafter, not_loaded, graph_room)
    _log.info("speculation: %s", drafting.plan())
    return drafting

"""Start-up, step by step: from options to a model runner with its graphs captured."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from surefoot.backends.devices import open_backend
from surefoot.backends.interface import Backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.files import HubAccess, locate
from surefoot.checkpoint.overrides import Overrides
from surefoot.config.options import OF_THE_MODELS_DTYPE, EngineOptions
from surefoot.distributed.sharding import Ranks
from surefoot.engine import agreement, memory
from surefoot.engine.driver import Driver, Executor
from surefoot.engine.fingerprint import fingerprint, weights_digest
from surefoot.engine.launcher import DriverGroup
from surefoot.engine.lora import LoRAReader
from surefoot.errors import ConfigError
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.limits import Capacity
from surefoot.layers.audio_encoder import AudioEncoder
from surefoot.layers.lora import LoRABank
from surefoot.models.decoder import Decoder
from surefoot.models.loader import DummySource, ModelSource, Placement
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.multimodal.audio.decoding import missing_extra
from surefoot.ops.needs import Scratch
from surefoot.runner.encoder import EncoderRunner
from surefoot.runner.model_program import target_program
from surefoot.runner.model_runner import ModelRunner
from surefoot.runner.prompt_logprobs import PromptLogprobsRunner
from surefoot.scheduler.drafting import Drafting
from surefoot.spec_decode.costs import RowCurve, StepCosts
from surefoot.spec_decode.drafter import PICK_ANOTHER, DrafterSpec, LoadedModel, Target
from surefoot.spec_decode.policy import DraftPolicy
from surefoot.spec_decode.registry import open_drafter
from surefoot.tokenizer.absent import NoTokenizer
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
    eos_token_ids: frozenset[int]
    idle_blocks: int
    fingerprint: str
    checkpoint: Checkpoint
    weights_digest: str


def start_engine(options: EngineOptions, aux_layers: Sequence[int]) -> Parts:
    """On rank 0, which starts the workers of its node."""
    if aux_layers and (options.speculation or options.enable_prefix_caching):
        raise ConfigError("Aux hidden states are recorded only without a drafter and without prefix caching.")
    with ExitStack() as on_failure:
        backend = open_backend(options.device, options.local_ranks, options.threads)
        on_failure.callback(backend.close)
        sources = Sources(options)
        ranks = DriverGroup(options, backend.device) if options.tensor_parallel_size > 1 else Ranks()
        on_failure.callback(ranks.close)
        parts = start_rank(backend, ranks, sources, aux_layers)
        on_failure.pop_all()
    return parts


class Sources:
    """The configs and the tokenizer, opened: all that can be refused without the weights."""

    def __init__(self, options: EngineOptions) -> None:
        source = DummySource if options.load_format == "dummy" else ModelSource
        self.options = options
        access = HubAccess(options.download_dir, options.hf_token)
        checkpoint = Checkpoint(locate(options.model, options.revision, access), overrides=_overrides(options))
        self.target = source(checkpoint, options.dtype, options.quantization)
        for name in OF_THE_MODELS_DTYPE:
            options.require_dtype(name, str(self.target.dtype).removeprefix("torch."))
        self.tokenizer = NoTokenizer() if options.skip_tokenizer_init else _open_tokenizer(options, access)
        speculation = options.speculation
        self.drafter = (
            open_drafter(speculation, Target(self.target, self.tokenizer, options.dtype)) if speculation else None
        )
        Ranks.require_heads(self.target.config.num_attention_heads, options.tensor_parallel_size)
        self.context = memory.context_length(options, self.target)


def _overrides(options: EngineOptions) -> Overrides:
    """Only node 0 makes requests, so the others need not have the folder of `generation_config`."""
    source = "auto" if options.node_rank else options.generation_config
    return Overrides(options.json("hf_overrides"), source, options.json("override_generation_config"))


def _open_tokenizer(options: EngineOptions, access: HubAccess) -> Tokenizer:
    revision = options.tokenizer_revision or (None if options.tokenizer else options.revision)
    return Tokenizer(
        locate(options.tokenizer or options.model, revision, access),
        options.chat_template,
        options.allow_special_tokens_in_messages,
        options.chat_template_content_format,
        options.json("default_chat_template_kwargs"),
    )


def start_rank(backend: Backend, ranks: Ranks, sources: Sources, aux_layers: Sequence[int] = ()) -> Parts:
    """On every rank, at the same time."""
    options, target, drafter, tokenizer = sources.options, sources.target, sources.drafter, sources.tokenizer
    agreement.require_same_settings(ranks, options, backend, target, drafter)

    # Load the weights.
    available = backend.available_bytes(options.gpu_memory_utilization)

    def spare_bytes() -> int:
        return memory.spare_bytes(target, drafter.weight_bytes if drafter else 0, available, ranks.size)

    spare_bytes()  # Refuses a model that cannot fit before it loads. Only loading shows whether a stored head is kept.
    bank = LoRABank(backend, options.max_loras, options.max_lora_rank, target.dtype) if options.enable_lora else None
    placement = Placement(backend, ranks, sources.context)
    model = target.load(placement, options.attention_backend, bank)
    draft_model = drafter.load(placement, model) if drafter else None
    agreement.require_same_weights(ranks, target, drafter)
    checksums = agreement.every_checksum(ranks, target)
    aux_hidden_states = model.capture_aux_hidden_states(aux_layers) if aux_layers else None

    # Size the KV cache from the memory that they leave.
    models: list[LoadedModel] = [model, draft_model] if draft_model else [model]
    audio = _audio_encoders(models)
    encoders = {name: EncoderRunner(encoder, backend) for name, encoder in audio.items()}
    spare = spare_bytes() - (bank.total_bytes if bank else 0) - sum(each.needs.rope_bytes for each in models)
    spare -= sum(encoder.buffer_bytes for encoder in encoders.values())
    plan = memory.plan(options, backend, target, model, drafter, spare)
    capacity = agreement.smallest_capacity(ranks, plan.capacity)
    _log.info(
        "loaded %s in %s on %s (%s)%s; the KV cache holds %s tokens in up to %.2f GiB",
        options.model,
        target.formats,
        backend.device.type,
        backend.description,
        f", as one of {ranks.size} ranks" * (ranks.size > 1),
        f"{capacity.num_blocks * options.block_size:,}",
        plan.kv_cache_bytes / 2**30,
    )
    if encoders and (remedy := missing_extra()):
        _log.warning("Only text will be taken. %s", remedy)

    # Allocate the buffers, and capture and check the graphs.
    runner = _model_runner(sources, backend, model, capacity, aux_hidden_states, encoders)
    tokenizer_eos = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
    return Parts(
        runner=Driver(runner, ranks) if isinstance(ranks, DriverGroup) else runner,
        ranks=ranks,
        drafting=_drafting(runner, model, drafter) if drafter and ranks.tp_rank == 0 else None,
        loras=LoRAReader(target, bank),
        tokenizer=tokenizer,
        audio=audio["target"].config if audio else None,
        eos_token_ids=target.checkpoint.eos_token_ids.union(tokenizer_eos),
        idle_blocks=min(plan.idle_blocks, capacity.num_blocks),
        fingerprint=fingerprint(options, target, backend, checksums),
        checkpoint=target.checkpoint,
        weights_digest=weights_digest(checksums),
    )


def _audio_encoders(models: Sequence[LoadedModel]) -> dict[str, AudioEncoder]:
    """A draft model with an encoder gets the audio too. One without drafts from the text around it."""
    named = zip(("target", "drafter"), models, strict=False)
    found = {name: model.encoders.get("audio") for name, model in named if isinstance(model, Decoder)}
    encoders = {name: encoder for name, encoder in found.items() if isinstance(encoder, AudioEncoder)}
    if len({encoder.config.interface for encoder in encoders.values()}) > 1:
        raise ConfigError(f"The drafter and the target cut audio into tokens in different ways. {PICK_ANOTHER}")
    return encoders if "target" in encoders else {}


def _model_runner(
    sources: Sources,
    backend: Backend,
    model: Decoder,
    capacity: Capacity,
    aux_hidden_states: Scratch | None,
    encoders: dict[str, EncoderRunner],
) -> ModelRunner:
    settings, spec = sources.options.graphs, sources.drafter
    if model.loras:
        model.loras.load_noise()
    program = target_program(model, backend, capacity, sources.options.max_logprobs)
    target = GraphRunner("target", program, settings)
    drafter = None
    if spec:
        settings = replace(settings, enforce_eager=spec.config.enforce_eager)
        drafter = spec.build(GraphRunner("drafter", spec.allocate(program), settings))
    prompt_logprobs, by_modality = PromptLogprobsRunner(model, program.buffers), {"audio": encoders} if encoders else {}
    runner = ModelRunner(target, prompt_logprobs, drafter, model.loras, aux_hidden_states, by_modality)
    for graphs in runner.graph_runners:
        if encoder := encoders.get(graphs.name):
            encoder.attach(graphs.buffers.kv_caches)
            size = encoder.buffer_bytes / 2**20
            _log.info("%s: its audio encoder runs outside graphs, in %.0f MiB of buffers", graphs.name, size)
    return runner


def _drafting(runner: ModelRunner, model: Decoder, drafter: DrafterSpec) -> Drafting:
    policy = None
    if runner.capacity.drafts_vary:
        lengths = runner.graph_runners[0].decode_lens or range(1, drafter.num_drafts + 2)
        costs = StepCosts(RowCurve.profile(runner.backend, model.lm_head.vocabulary.weight), drafter.cost)
        policy = DraftPolicy(costs, [length - 1 for length in lengths])
        policy.warn_if_futile(drafter.num_drafts)
    return Drafting(runner.capacity, policy, drafter.traits(runner.capacity))

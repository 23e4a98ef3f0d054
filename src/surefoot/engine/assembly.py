"""Start-up: from options to a runner with its graphs captured."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.interface import Backend
from surefoot.backends.request_rows import RequestRows
from surefoot.checkpoint import Tokenizer
from surefoot.engine import sizing
from surefoot.engine.loading import ModelSource, refuse_other_vocabulary
from surefoot.engine.options import EngineOptions
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.limits import Capacity
from surefoot.models.decoder import Decoder
from surefoot.runner.model_program import ModelPrograms
from surefoot.runner.runner import Runner
from surefoot.speculation.draft_model import DraftModelDrafter, draft_model_shapes
from surefoot.speculation.drafter import Drafter
from surefoot.speculation.ngram import NgramDrafter

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    runner: Runner
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    idle_blocks: int


def assemble(options: EngineOptions) -> Parts:
    backend = CpuBackend()
    try:
        return _assemble(options, backend)
    except BaseException:
        backend.close()
        raise


def _assemble(options: EngineOptions, backend: Backend) -> Parts:
    speculation = options.speculation
    target = ModelSource(options.model, options.revision, options.dtype)
    tokenizer_revision = None if options.tokenizer else options.revision
    tokenizer = Tokenizer.open(options.tokenizer or options.model, tokenizer_revision, options.chat_template)
    sources = [(target, options.attention_backend)]
    if speculation and speculation.model:
        draft = ModelSource(speculation.model, speculation.revision, options.dtype)
        refuse_other_vocabulary(draft, Tokenizer.open(speculation.model, speculation.revision), target, tokenizer)
        sources.append((draft, speculation.attention_backend))

    context = sizing.context_length(options, target)
    spare = sizing.spare_bytes([source for source, _ in sources], backend.available_bytes())
    models = [source.load(backend, attention, context) for source, attention in sources]
    cache = sizing.cache_size(options, models, context, spare, target.weight_bytes)
    capacity = Capacity(
        max_requests=min(options.max_num_seqs, options.max_num_batched_tokens),
        max_tokens=options.max_num_batched_tokens,
        max_model_len=cache.max_model_len,
        vocab_size=target.config.vocab_size,
        block_size=options.block_size,
        num_blocks=cache.blocks,
        num_drafts=speculation.num_speculative_tokens if speculation else 0,
    )
    _log.info(
        "loaded %s in %s on %s (%s); the cache holds %s tokens in up to %.2f GiB",
        options.model,
        str(target.dtype).removeprefix("torch."),
        backend.device.type,
        backend.description,
        f"{cache.blocks * options.block_size:,}",
        cache.total_bytes / 2**30,
    )
    tokenizer_eos = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
    return Parts(
        runner=_runner(options, backend, capacity, *models),
        tokenizer=tokenizer,
        eos_token_ids=target.checkpoint.eos_token_ids.union(tokenizer_eos),
        sampling_defaults=target.checkpoint.sampling_defaults if options.generation_config == "auto" else {},
        idle_blocks=cache.idle_blocks,
    )


def _runner(
    options: EngineOptions, backend: Backend, capacity: Capacity, model: Decoder, draft_model: Decoder | None = None
) -> Runner:
    requests = RequestRows(
        backend,
        rows=capacity.max_requests,
        max_len=capacity.max_model_len,
        max_blocks=capacity.blocks_for(capacity.max_model_len),
        vocab_size=capacity.vocab_size,
        num_drafts=capacity.num_drafts,
    )
    programs = ModelPrograms(backend, capacity, requests)
    target = GraphRunner("target", programs.target(model, options.max_logprobs), options.graphs)
    if options.speculation is None:
        return Runner(target, None)
    settings = replace(options.graphs, enforce_eager=options.speculation.enforce_eager)
    drafter: Drafter
    if draft_model is None:
        drafter = NgramDrafter(options.speculation, target.buffers, settings)
    else:
        program = programs.drafter(draft_model, draft_model_shapes(capacity))
        drafter = DraftModelDrafter(GraphRunner("drafter", program, settings))
    return Runner(target, drafter)

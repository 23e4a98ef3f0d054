"""What becomes of each flag of vLLM 0.32's `serve`, and each keyword of its `LLM`, that Surefoot does not apply.

Only what would change the answer, or silently break a deployment, is refused. A flag that Surefoot has needs no row,
and one that it gains leaves its row by that alone. docs/vllm-flags.md is written from this table.

A row gives each flag with the value, or the tuple of values, at which it asks for nothing. That also says how the
flag is spelled: False or True is a switch, [] takes several values, and {} takes JSON. None is a flag with no such
value, and `bool` such a switch. With a `When`, the row is only for some values, even of a flag that Surefoot has.
The first row that fits counts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

from surefoot.config.speculative import method_name


class Effect(StrEnum):
    APPLIED = "applied"
    ALREADY = "already so"
    NONE = "no effect"
    REFUSED = "refused"


@dataclass(frozen=True)
class When:
    label: str  # For the docs.
    holds: Callable[[Any, Mapping[str, Any]], bool]  # Of the value, and of those given beside it.


@dataclass(frozen=True)
class Row:
    effect: Effect
    reason: str  # A refusal ends with its remedy.
    flags: Mapping[str, object]  # `name.key` is a key of a JSON flag, and `name.*` any other key.


def _row(effect: Effect, reason: str, *keys: Mapping[str, object], **flags: object) -> Row:
    return Row(effect, reason, flags | {name: entry for each in keys for name, entry in each.items()})


def _keys(flag: str, others: object = ..., **keys: object) -> dict[str, object]:
    return {f"{flag}.{key}": entry for key, entry in (keys | ({} if others is ... else {"*": others})).items()}


def _only(*patterns: str) -> When:
    def matches(value: object, _given: object) -> bool:
        return isinstance(value, str | int) and any(fnmatchcase(str(value).lower(), p.lower()) for p in patterns)

    return When(", ".join(f"`{pattern}`" for pattern in patterns), matches)


_OF_VIDEO = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "videos_kwargs")


def _has_fp8_cache(given: Mapping[str, Any]) -> bool:
    return str(given.get("kv_cache_dtype")).lower().startswith("fp8")


def _is_lacking_method(value: object, _given: object) -> bool:
    method = method_name(value)
    return method in ("eagle", "medusa", "mlp_speculator", "custom_class")


_ATTENTION_KERNELS = _only(
    *("auto", "*FLASH*", "*_ATTN*", "*_MLA*", "ROCM_*", "*_MSA", "*_SPARSE"),
    *("FLEX_ATTENTION", "TORCH_SDPA", "XFORMERS", "B12X"),
)
_STORED_FORMATS = (
    *("awq", "awq_marlin", "auto_awq", "cpu_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16", "auto-round", "inc"),
    *("compressed-tensors", "*mxfp4", "deepseek_v4_fp8", "gguf"),
)
_OTHER_FORMATS = (
    *("gptq_marlin_24", "gptq_bitblas", "modelopt*", "bitsandbytes", "marlin"),
    *("fp8_*", "fbgemm_fp8", "fp_quant", "nvfp4*"),
    *("mxfp8", "int8_*", "experts_int8", "humming", "quark", "torchao", "online"),
)

NOTHING_ASKED = _row(Effect.ALREADY, "At this value it asks for nothing that Surefoot lacks.")
LACKING_DRAFTER = _row(
    Effect.NONE,
    "Surefoot lacks this drafting method, and starts without it. The replies are the same.",
    _keys("speculative_config", method=When("that Surefoot lacks", _is_lacking_method)),
)

ROWS = (
    _row(Effect.ALREADY, "A request's priority always counts, and then its arrival.", scheduling_policy=None),
    _row(Effect.ALREADY, "Cached tokens are always counted in the usage.", enable_prompt_tokens_details=bool),
    _row(Effect.ALREADY, "A server always restarts a core that it has lost.", enable_fault_tolerance=bool),
    _row(Effect.ALREADY, "/load always answers.", enable_server_load_tracking=bool),
    _row(
        Effect.ALREADY,
        "Only node 0 takes requests.",
        headless=When("with `--node-rank` above 0", lambda value, given: bool(value and given.get("node_rank"))),
    ),
    _row(
        Effect.ALREADY,
        "Surefoot has no such kernel or scheme to switch off.",
        disable_cascade_attn=bool,
        disable_custom_all_reduce=bool,
    ),
    _row(
        Effect.ALREADY,
        "Configs and weights are read in transformers' format.",
        load_format=_only("hf", "safetensors"),
    ),
    _row(
        Effect.NONE,
        "The model's own files say how its config, weights and tokenizer are read.",
        config_format=("auto", "hf"),
        load_format=_only("mistral", "gguf"),
        tokenizer_mode=_only("slow", "mistral", "deepseek_v4", "kimi_k3", "inkling"),
        quantization=_only(*_STORED_FORMATS),
        allow_deprecated_quantization=False,
    ),
    _row(
        Effect.NONE,
        "Surefoot has one loader, which fetches and reads only the safetensors files that it needs.",
        load_format=_only("fastsafetensors", "instanttensor", "runai_streamer"),
        safetensors_load_strategy=None,
        safetensors_prefetch_num_threads=None,
        safetensors_prefetch_block_size=None,
        model_loader_extra_config={},
        ignore_patterns=[],
        use_tqdm_on_load=bool,
        pt_load_map_location=None,
        max_parallel_loading_workers=None,
    ),
    _row(
        Effect.NONE,
        "A checkpoint's code is never run.",
        trust_remote_code=When("when on", lambda value, _: value is True),
        code_revision=None,
    ),
    _row(
        Effect.NONE,
        "Surefoot has its own kernels.",
        _keys("attention_config", others=None),
        _keys("speculative_config", attention_backend=_ATTENTION_KERNELS, moe_backend=None),
        attention_backend=_ATTENTION_KERNELS,
        moe_backend="auto",
        linear_backend="auto",
        mamba_backend=None,
        mamba_ssu_algorithm=None,
        gdn_prefill_backend=None,
        kda_prefill_backend="auto",
        kda_decode_backend="auto",
        sparse_indexer_topk_backend="auto",
        kernel_config={},
        ir_op_priority={},
        enable_flashinfer_autotune=False,
        use_replayssm=False,
        replayssm_buffer_len=None,
        use_fp64_gumbel=False,
        enable_batch_sharded_sampling=False,
        enable_cumem_allocator=False,
    ),
    _row(
        Effect.NONE,
        "Surefoot has no compiler, and captures its graphs by cudagraph_mode alone.",
        _keys("compilation_config", others=None),
        compilation_config=_only("0", "1", "2", "3"),
        optimization_level=None,
        performance_mode="balanced",
        jit_monitor_mode=None,
        jit_monitor_verbose=False,
    ),
    _row(
        Effect.NONE,
        "Prompts are always prefilled in chunks, within --max-num-batched-tokens, --max-num-seqs and "
        "--prefill-step-seconds.",
        enable_chunked_prefill=True,
        disable_chunked_mm_input=False,
        long_prefill_token_threshold_adaptive=False,
        max_num_scheduled_tokens=None,
        max_num_active_seqs=None,
        scheduler_reserve_full_isl=True,
        watermark=0,
        prefill_schedule_interval=1,
    ),
    _row(
        Effect.NONE,
        "Surefoot lays out its KV cache and recurrent state in one way, in blocks of at least 16 tokens.",
        block_size=_only("1", "2", "4", "8"),
        prefix_caching_hash_algo="sha256",
        prefix_cache_retention_interval=None,
        prefix_match_unit=None,
        disable_hybrid_kv_cache_manager=False,
        kv_cache_dtype_skip_layers=When("without an FP8 KV cache", lambda _value, given: not _has_fp8_cache(given)),
        kv_sharing_fast_prefill=False,
        swa_bounded_replay=bool,
        mamba_block_size=None,
        mamba_cache_mode=None,
        enable_mamba_shared_prefix_checkpoint=False,
        enable_mamba_cache_stochastic_rounding=False,
        mamba_cache_philox_rounds=0,
        engram_config={},
    ),
    LACKING_DRAFTER,
    _row(
        Effect.NONE,
        "It would tune the drafter, which changes no reply.",
        _keys(
            "speculative_config",
            quantization=_only(*_STORED_FORMATS, *_OTHER_FORMATS),
            rejection_sample_method=_only("standard", "block", "strict", "probabilistic"),
            **dict.fromkeys(("draft_sample_method", "draft_tensor_parallel_size", "draft_load_config")),
            **dict.fromkeys(("max_model_len", "kv_cache_dtype", "code_revision", "parallel_drafting")),
            **dict.fromkeys(("disable_padded_drafter_batch", "disable_eagle_block_drop", "disable_by_batch_size")),
            **dict.fromkeys(("use_local_argmax_reduction", "use_heterogeneous_vocab", "dspark_draft_topk")),
            **dict.fromkeys(("num_speculative_tokens_per_batch_size", "index_share_for_mtp_iteration")),
        ),
    ),
    _row(
        Effect.NONE,
        "Every replica holds all the experts, and each of its tensor-parallel ranks holds a slice of every expert. "
        "The replies are the same.",
        enable_expert_parallel=False,
        all2all_backend=None,
        enable_eplb=False,
        eplb_config={},
        expert_placement_strategy=None,
        enable_ep_weight_filter=False,
    ),
    _row(
        Effect.NONE,
        "Surefoot starts its own ranks, and sets how they work together.",
        distributed_executor_backend=When(
            "other than `mp` and `uni`, with one rank",
            lambda value, given: value not in ("mp", "uni") and (given.get("tensor_parallel_size") or 1) == 1,
        ),
        distributed_timeout_seconds=None,
        cpu_distributed_timeout_seconds=None,
        numa_bind=False,
        numa_bind_nodes=[],
        numa_bind_cpus=[],
        enable_hc_sp=False,
        enable_dbo=False,
        dbo_decode_token_threshold=None,
        dbo_prefill_token_threshold=None,
        ubatch_size=0,
        enable_shm_tensor_arena=False,
    ),
    _row(
        Effect.NONE,
        "Surefoot places its replicas, and chooses their addresses.",
        data_parallel_address=None,
        data_parallel_rpc_port=None,
        data_parallel_size_local=When(
            "with Ray, or if it is the whole size",
            lambda value, given: (
                given.get("data_parallel_backend") == "ray" or str(value) == str(given.get("data_parallel_size", 1))
            ),
        ),
    ),
    _row(
        Effect.NONE,
        "It tunes a kind of parallelism or offloading that is not in use.",
        dcp_comm_backend=None,
        dcp_q_replicate=False,
        dcp_kv_cache_interleave_size=1,
        cp_kv_cache_interleave_size=1,
        data_parallel_supervisor_port=None,
        dp_supervisor_probe_interval_s=None,
        dp_supervisor_probe_timeout_s=None,
        dp_supervisor_probe_failure_threshold=None,
        dp_sync_interval=None,
        disable_nccl_for_dp_synchronization=False,
        elastic_ep_max_dp_size=None,
        fault_tolerance_config={},
        aggregate_engine_logging=False,
        kv_offloading_backend=None,
        offload_backend="auto",
        cpu_offload_params=[],
        offload_num_in_group=1,
        offload_prefetch_step=1,
        offload_params=[],
    ),
    _row(
        Effect.NONE,
        "Surefoot takes no video, and has one way to prepare, cache and encode images and audio.",
        _keys("limit_mm_per_prompt", others=0),
        _keys("media_io_kwargs", video=None),
        _keys("mm_processor_kwargs", **dict.fromkeys(_OF_VIDEO), use_fast=None, truncation=None),
        video_pruning_rate=0,
        mm_processor_cache_gb=0,
        mm_processor_cache_type=None,
        mm_processor_device="auto",
        mm_hasher_algorithm=None,
        mm_shm_cache_max_object_size_mb=None,
        mm_encoder_tp_mode=None,
        mm_encoder_attn_backend=None,
        mm_encoder_attn_dtype=None,
        mm_encoder_fp8_scale_path=None,
        mm_encoder_fp8_scale_save_path=None,
        mm_encoder_fp8_scale_save_margin=None,
        mm_tensor_ipc=None,
        mm_ipc_gpu_memory_gb=0,
        mm_device_do_normalize=bool,
        interleave_mm_strings=False,
        skip_mm_profiling=False,
        video_pruning_method=None,
        trust_request_mm_kwargs=False,
    ),
    _row(
        Effect.NONE,
        "Surefoot holds and applies adapters in one way.",
        max_cpu_loras=None,
        fully_sharded_loras=False,
        specialize_active_lora=False,
        enable_mixed_moe_lora_format=False,
        max_lora_cls_labels=None,
        enable_tower_connector_lora=True,
    ),
    _row(
        Effect.NONE,
        "Grammars are always compiled by llguidance, and --reasoning-parser says where they begin.",
        _keys("structured_outputs_config", backend=("auto", "guidance")),
        _keys("reasoning_config", reasoning_parser=None),
    ),
    _row(
        Effect.REFUSED,
        "Node 0 would take requests all the same. Leave it out, or give --node-rank above 0.",
        headless=False,
        api_server_count=_only("0"),
    ),
    _row(
        Effect.NONE,
        "One process serves, with limits of its own, and sends each token as it comes.",
        api_server_count=1,
        renderer_num_workers=None,
        stream_interval=1,
        max_num_queued_tokens=None,
        h11_max_incomplete_event_size=None,
        h11_max_header_count=None,
    ),
    _row(
        Effect.NONE,
        "Surefoot's log, metrics and replies have no such setting.",
        logging_config={},
        log_config_file=None,
        log_error_stack=False,
        enable_log_deltas=False,
        enable_logging_iteration_details=False,
        show_hidden_metrics_for_version=None,
        custom_histogram_buckets={},
        kv_cache_metrics=False,
        kv_cache_metrics_sample=None,
        cudagraph_metrics=False,
        enable_mfu_metrics=False,
        enable_per_request_metrics=False,
        enable_mm_processor_stats=False,
        collect_detailed_traces=[],
        enable_layerwise_nvtx_tracing=False,
        ray_workers_use_nsight=False,
        profiler_config={},
        fingerprint_mode="full",
        fingerprint_value=None,
        enable_offline_docs=False,
        fail_on_environ_validation=False,
    ),
    _row(
        Effect.NONE,
        "It tunes something that Surefoot lacks, and a request for that gets an error.",
        trust_request_chat_template=False,
        cohere_is_reasoning_model=bool,
        cohere_format=None,
        enable_flash_late_interaction=bool,
        sleep_mode_offload_cudagraph=False,
        sleep_preserve_parameter_names=[],
        enable_nccl_comm_suspend=False,
    ),
    _row(
        Effect.NONE,
        "/inference/v1/generate is always on, and the routes that render are not offered.",
        enable_scale_out=False,
    ),
    _row(
        Effect.NONE,
        "Only `surefoot serve` has a use for it.",
        served_model_name=[],
        reasoning_parser=None,
        max_num_queued_reqs=None,
        shutdown_timeout=None,
        log_level=None,
        enable_log_requests=False,
        disable_log_stats=bool,
    ),
    _row(
        Effect.NONE,
        "vLLM no longer has it either.",
        disable_log_requests=False,
        swap_space=None,
        guided_decoding_backend=None,
        enable_reasoning=False,
        max_seq_len_to_capture=None,
        cuda_graph_sizes=[],
        num_scheduler_steps=None,
        max_num_partial_prefills=None,
        max_long_partial_prefills=None,
        preemption_mode=None,
        use_v2_block_manager=False,
        disable_async_output_proc=False,
        disable_frontend_multiprocessing=False,
        disable_mm_preprocessor_cache=False,
        calculate_kv_scales=False,
        speculative_model=None,
        num_speculative_tokens=None,
    ),
    # The answer would change.
    _row(
        Effect.REFUSED,
        "The KV cache can be quantized in one way. Give --kv-cache-dtype fp8 in its place, or leave it out.",
        _keys("attention_config", use_fp4_indexer_cache=False, indexer_kv_dtype="auto"),
        kv_cache_dtype=_only("fp8_e5m2", "fp8_inc", "*_ds_mla", "*fp4*", "int[0-9]*", "*quant*"),
        attention_backend=_only("*QUANT"),
    ),
    _row(
        Effect.REFUSED,
        "Layers cannot be left out of an FP8 KV cache by hand. Leave it out, or --kv-cache-dtype too.",
        kv_cache_dtype_skip_layers=[],
    ),
    _row(
        Effect.REFUSED,
        "Recurrent state is kept in float32. Leave it out.",
        mamba_cache_dtype=("auto", "float32"),
        mamba_ssm_cache_dtype=("auto", "float32"),
    ),
    _row(
        Effect.REFUSED,
        "This format is not offered. Use a checkpoint in AWQ, GPTQ, compressed-tensors, GGUF, FP8, MXFP4 or 16 bits; "
        "--quantization int8 or int4 shrinks the last as it loads.",
        quantization=_only(*_OTHER_FORMATS),
        quantization_config={},
    ),
    _row(
        Effect.REFUSED,
        "Only safetensors and GGUF files are read. Leave it out, and give a model that has them.",
        load_format=_only(*("pt", "npcache", "tensorizer", "*sharded*", "bitsandbytes", "ipc_cache", "modelexpress")),
    ),
    _row(
        Effect.REFUSED,
        "This chat format is not built in. Leave it out, and give --chat-template if the model has none.",
        tokenizer_mode=("auto", "hf"),
    ),
    _row(
        Effect.REFUSED,
        "A model runs as its own config.json or GGUF file says. Change that with --hf-overrides.",
        _keys("attention_config", use_non_causal=False),
        hf_config_path=None,
        disable_sliding_window=False,
        rope_scaling={},
        rope_theta=None,
    ),
    _row(
        Effect.REFUSED,
        "Only Surefoot's own models and code run, and no plugin. Leave it out.",
        _keys("structured_outputs_config", reasoning_parser_plugin=None),
        model_impl=("auto", "vllm"),
        model_class_overrides={},
        logits_processors=[],
        io_processor_plugin=None,
        tool_parser_plugin=None,
        reasoning_parser_plugin=None,
        tool_server=None,
        scheduler_cls=None,
        worker_cls="auto",
        worker_extension_cls=None,
        additional_config={},
    ),
    _row(
        Effect.REFUSED,
        "Only text generation is offered, and no embedding, scoring or diffusion. Serve such a model with vLLM.",
        runner=("auto", "generate"),
        task=("auto", "generate"),
        convert=("auto", "none"),
        pooler_config={},
        diffusion_config={},
    ),
    _row(
        Effect.REFUSED,
        "Give the parser as --reasoning-parser, which brings its own markers.",
        _keys("structured_outputs_config", reasoning_parser=None),
        _keys("reasoning_config", others=None),
    ),
    _row(
        Effect.REFUSED,
        "It would change which tokens a reply may have, in a way that is not offered. Leave it out.",
        _keys("structured_outputs_config", others=False),
        _keys("speculative_config", rejection_sample_method=None),
        _keys("speculative_config", synthetic_acceptance_rates=None, synthetic_acceptance_length=None),
        tool_strict_level="auto",
        anthropic_disabled_thinking_effort="auto",
        watermark_config={},
        enable_trace_replay=False,
    ),
    _row(
        Effect.REFUSED,
        "An adapter is applied whole, and only where a request names it. Leave it out.",
        lora_target_modules=[],
        default_mm_loras={},
        enable_moe_shared_loras=False,
    ),
    # The deployment would break.
    _row(
        Effect.REFUSED,
        "One server starts all its replicas, and their number is fixed. Leave it out; over several machines, give "
        "--data-parallel-backend ray.",
        data_parallel_size_local=None,
        data_parallel_rank=0,
        data_parallel_start_rank=0,
        data_parallel_hybrid_lb=False,
        data_parallel_external_lb=False,
        data_parallel_multi_port_external_lb=False,
        enable_elastic_ep=False,
    ),
    _row(
        Effect.REFUSED,
        "Pipeline and context parallelism are not offered. Give all the devices to --tensor-parallel-size.",
        pipeline_parallel_size=1,
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    ),
    _row(
        Effect.REFUSED,
        "Surefoot starts its own ranks. Leave it out; over several machines, give --nnodes and --node-rank.",
        distributed_executor_backend=("mp", "uni"),
    ),
    _row(Effect.REFUSED, "Choose the GPUs with CUDA_VISIBLE_DEVICES.", device_ids=None),
    _row(
        Effect.REFUSED,
        "Caches are not transferred, published or offloaded. Leave it out, so that each server does its own prefill.",
        _keys("attention_config", hisparse_config=None),
        kv_transfer_config={},
        kv_events_config={},
        kv_offloading_size=0,
        ec_transfer_config={},
        ec_manager_config={},
        mm_encoder_only=False,
    ),
    _row(
        Effect.REFUSED,
        "Weights are not offloaded. Leave it out, and make them fit with --quantization or --tensor-parallel-size.",
        cpu_offload_gb=0,
        offload_group_size=0,
    ),
    _row(
        Effect.REFUSED,
        "Sleep, and outputs for training other than logprobs, are not offered. Leave it out.",
        _keys("speculative_config", method=_only("extract_hidden_states")),
        enable_sleep_mode=False,
        enable_return_routed_experts=False,
        return_sampling_mask=False,
        aux_output_config={},
    ),
    _row(
        Effect.REFUSED,
        "gRPC is not offered, and no route can be turned off. Leave it out; /inference/v1/generate takes token ids.",
        tokens_only=False,
        grpc=False,
        grpc_port=None,
    ),
    _row(
        Effect.REFUSED,
        "Images are only sized by min_pixels, max_pixels, size and do_image_splitting. Leave it out.",
        _keys("media_io_kwargs", others=None),
        _keys("mm_processor_kwargs", do_pan_and_scan=False, others=None),
    ),
    _row(
        Effect.REFUSED,
        "Embeddings are not taken as input. Leave it out to serve text, images and audio.",
        enable_mm_embeds=False,
        enable_prompt_embeds=False,
    ),
    _row(
        Effect.REFUSED,
        "No middleware is loaded and no traces are sent. Leave it out, and do that in a proxy in front.",
        middleware=[],
        otlp_traces_endpoint=None,
    ),
)

# The other names of flags, Surefoot's own among them.
ALIASES = {
    "quantization": "-q",
    "compilation_config": "-cc",
    "speculative_config": "-sc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
    "optimization_level": "-O",
    "gpu_memory_utilization": "--device-memory-utilization",
    "api_server_count": "-asc",
    "nnodes": "-n",
    "node_rank": "-r",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "enable_expert_parallel": "-ep",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
}


def _kinds() -> dict[str, type]:
    kinds: dict[str, type] = {}
    for name, entry in (item for row in ROWS for item in row.flags.items()):
        flag, dot, _ = name.partition(".")
        kind = dict if dot else bool if entry is bool else type(entry)
        kinds[flag] = kind if kind in (bool, list, dict) else kinds.get(flag, str)
    return kinds


KINDS = _kinds()  # How each flag of the table is spelled: as a bool, a list, a dict or a str.
KEYED = {name.partition(".")[0] for row in ROWS for name in row.flags if "." in name}  # Judged key by key.


def find_row(name: str, value: object, given: Mapping[str, Any], is_own: bool) -> Row | None:
    """None if the value is to be applied or, unless it `is_own`, if the name is unknown."""
    for listed in (name, f"{name.partition('.')[0]}.*") if "." in name else (name,):
        for row in (row for row in ROWS if listed in row.flags):
            entry = row.flags[listed]
            if isinstance(entry, When):
                if entry.holds(value, given):
                    return row
            elif not is_own:
                return NOTHING_ASKED if value in ("", [], {}, (), set(), *harmless_values(entry)) else row
    return None


def harmless_values(entry: object) -> tuple[object, ...]:
    return entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, int | str) else ()

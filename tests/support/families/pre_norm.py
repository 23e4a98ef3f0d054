"""The families whose released files are laid out as transformers saves them."""

from functools import partial

from support.families.building import BASE, Tiny, noisy_model, save

_MOE = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
_LATENT = _MOE | {"n_routed_experts": 8, "num_key_value_heads": 4, "kv_lora_rank": 32, "v_head_dim": 12}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_DELTA = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA |= {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_DELTA_MOE = _DELTA | _MOE | {"num_experts": 8, "shared_expert_intermediate_size": 40}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_VISION |= {"num_position_embeddings": 4, "patch_size": 2}
_GRANITE = {"embedding_multiplier": 5, "attention_multiplier": 0.4, "residual_multiplier": 0.7, "logits_scaling": 1.5}
_DENSE_HYBRID = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
_DENSE_HYBRID |= {"shared_intermediate_size": 72, "position_embedding_type": "rope", "time_step_limit": [0.0, 1.0]}

# What each architecture adds to the tiny Llama's config.
FIELDS = {
    "LlamaForCausalLM": {},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {"head_dim": 24},
    "Qwen3MoeForCausalLM": _MOE | {"num_experts": 8, "mlp_only_layers": [0], "norm_topk_prob": True},
    "DeepseekV2ForCausalLM": _LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "Glm4MoeLiteForCausalLM": _LATENT | {"q_lora_rank": 40},
    "DeepseekV3ForCausalLM": _LATENT | _GROUPED | {"q_lora_rank": 40},
    "Glm4MoeForCausalLM": _MOE | _GROUPED | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    "Qwen3NextForCausalLM": _DELTA_MOE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "Qwen3_5ForCausalLM": _DELTA,
    "Qwen3_5ForConditionalGeneration": _DELTA,
    "Qwen3_5MoeForCausalLM": _DELTA_MOE,
    "Qwen3_5MoeForConditionalGeneration": _DELTA_MOE,
    "GraniteForCausalLM": _GRANITE,
    "GraniteMoeHybridForCausalLM": _GRANITE | _DENSE_HYBRID,
}


def _write(architecture, folder, dtype, stacked=False, **overrides):
    fields = BASE | FIELDS[architecture] | overrides
    if architecture.endswith("ForConditionalGeneration"):
        fields = {"text_config": fields, "vision_config": _VISION, "tie_word_embeddings": fields["tie_word_embeddings"]}
    save(noisy_model(architecture, fields), folder, dtype, stacked)


TINY = {architecture: Tiny(partial(_write, architecture)) for architecture in FIELDS}

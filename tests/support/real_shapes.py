"""The configs of real models, each cut down to one layer of each kind."""


def _config(architecture, vocab_size, hidden_size, heads, cached_heads, **rest):
    sizes = {"vocab_size": vocab_size, "hidden_size": hidden_size, "max_position_embeddings": 8192}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": cached_heads, "num_hidden_layers": 1}
    return {"architectures": [architecture], **sizes, **rest}


def _experts(count, per_token, width):
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width}


def _latent(plain_dim, value_dim):
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": plain_dim, "v_head_dim": value_dim}
    return widths | {"first_k_dense_replace": 0, "intermediate_size": 10240}


LLAMA_8B = _config("LlamaForCausalLM", 128256, 4096, 32, 8, intermediate_size=14336)
QWEN3_30B_A3B = _config(
    "Qwen3MoeForCausalLM", 151936, 2048, 32, 4, head_dim=128, intermediate_size=6144, norm_topk_prob=True
) | _experts(128, 8, 768)
DEEPSEEK_V2_LITE = _config("DeepseekV2ForCausalLM", 102400, 2048, 16, 16) | _latent(128, 128) | _experts(64, 6, 1408)
GLM_4_7_FLASH = (
    _config("Glm4MoeLiteForCausalLM", 154880, 2048, 20, 20, q_lora_rank=768) | _latent(192, 256) | _experts(64, 4, 1536)
)
QWEN3_5_35B_A3B = (
    _config("Qwen3_5MoeForCausalLM", 248320, 2048, 16, 2, head_dim=256, intermediate_size=512)
    | _experts(256, 8, 512)
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
)

_TOWER = {"hidden_size": 1152, "intermediate_size": 4304}
QWEN3_VL_8B = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "text_config": _config("", 151936, 4096, 32, 8, head_dim=128, intermediate_size=12288),
    "vision_config": _TOWER | {"depth": 1, "deepstack_visual_indexes": [0]},
}
GEMMA_3_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": _config("", 262208, 2560, 8, 4, intermediate_size=10240, sliding_window=1024),
    "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 16, "image_size": 896, "patch_size": 14},
}

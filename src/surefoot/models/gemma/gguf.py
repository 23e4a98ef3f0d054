"""Gemma's GGUF files."""

from surefoot.checkpoint.gguf.translation import Translation
from surefoot.errors import CheckpointError

_KINDS = _FULL, _SLIDING = "full_attention", "sliding_attention"
_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = _NAMES | {
    **{f"ffn_{name}_exps.weight": f"experts.{name}_proj" for name in ("gate", "up", "gate_up", "down")},
    **{"ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale"},
    **{"ffn_down_exps.scale": "router.per_expert_scale", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"},
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **{"per_layer_model_proj": "model.per_layer_model_projection", "layer_output_scale.weight": "layer_scalar"},
    **{"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"},
}
_LAYERS_OF_27B = 62
_STILL = 1e29  # The divisor of a frequency that does not turn is larger still.


def gemma3_from_gguf(gguf: Translation) -> None:
    gguf.describe("Gemma3ForCausalLM", "gemma3_text", _NAMES)
    gguf.restore_norms(r"norm\.weight$")
    _read_shared(gguf)
    if gguf.has("rope_freqs.weight"):
        raise _unexpected_rope_freqs(gguf)
    # No key has it. As in llama.cpp, the one release that differs is known by its depth.
    is_27b = gguf.layers == _LAYERS_OF_27B
    gguf.config["query_pre_attn_scalar"] = gguf.config["hidden_size"] / gguf.heads if is_27b else gguf.head_dim


def gemma4_from_gguf(gguf: Translation) -> None:
    keys, config = gguf.keys, gguf.config
    gguf.describe("Gemma4ForCausalLM", "gemma4_text", _GEMMA4_NAMES)
    _read_shared(gguf)
    sliding_dim = keys.without("attention.value_length_swa").integer("attention.key_length_swa")
    keys.require("rope.dimension_count_swa", sliding_dim)
    keys.require("rope.scaling.type", "none")
    factors = gguf.take_factors("rope_freqs.weight")
    turned = factors.count(1)
    if 2 * len(factors) != gguf.head_dim or not all(factor > _STILL for factor in factors[turned:]):
        raise _unexpected_rope_freqs(gguf)
    config["rope_parameters"][_FULL] |= {"rope_type": "proportional", "partial_rotary_factor": turned / len(factors)}

    kv_heads, widths = (gguf.layer_sizes(key) for key in ("attention.head_count_kv", "feed_forward_length"))
    slides = gguf.layer_flags("attention.sliding_window_pattern")
    with_keys = [layer for layer in range(gguf.layers) if gguf.has("attn_k.weight", layer)]
    config |= {
        "head_dim": sliding_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": sliding_dim if sliding else gguf.head_dim, "num_key_value_heads": kv_heads[layer]}
            for layer, sliding in enumerate(slides)
        },
        "attention_k_eq_v": not all(gguf.has("attn_v.weight", layer) for layer in with_keys),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0, minimum=0),
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, minimum=0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = gguf.shape("per_layer_token_embd.weight")[0]
    if keys.integer("expert_count", 0, minimum=0):
        gguf.copy_experts()
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}


def _read_shared(gguf: Translation) -> None:
    keys, config = gguf.keys, gguf.config
    gguf.cut_qkv()
    keys.number("rope.freq_base")  # Ollama's own files lack it, and the scaling that goes with it.
    sliding_rope = {"rope_theta": keys.number("rope.freq_base_swa", 1e4)}
    config["rope_parameters"] = {_FULL: config["rope_parameters"], _SLIDING: sliding_rope}
    config["final_logit_softcapping"] = keys.number("final_logit_softcapping", 0.0, allow_zero=True) or None
    if window := keys.integer("attention.sliding_window", 0, minimum=0):
        config["sliding_window"] = window
    pattern = "attention.sliding_window_pattern"
    if window and isinstance(keys.raw(pattern), list):
        config["layer_types"] = [_KINDS[slides] for slides in gguf.layer_flags(pattern)]
    else:
        config["sliding_window_pattern"] = keys.integer(pattern, 6) if window else 1


def _unexpected_rope_freqs(gguf: Translation) -> CheckpointError:
    return CheckpointError(f"{gguf.name} has a rope_freqs.weight that no Gemma has. Use another file.")

"""From the tensor names of DeepSeek-V4's releases, and of the blend that transformers saves, to those in its memory."""

import re

_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?embed\.", "model.embed_tokens."),
        (r"^(model\.)?head\.", "lm_head."),
        (r"^(layers|norm|hc_head)(?=[._])", r"model.\1"),
        (r"\.hc_head_", ".hc_head.hc_"),
        (r"\.hc_(attn|ffn)_", r".\1_hc."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attn\.", ".self_attn."),
        (r"\.attn_sink$", ".sinks"),
        (r"(attn|compressor)\.norm\.", r"\1.kv_norm."),
        (r"attn\.indexer\.(compressor\.)?", "attn.compressor.indexer."),
        (r"indexer\.weights_proj\.", "indexer.scorer.weights_proj."),
        (r"\.ape$", ".position_bias"),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
        (r"\.ffn\.", ".mlp."),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.w2\.", ".down_proj."),
    )
]
_DRAFTER_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^mtp\.0\.main_proj\.", "fc."),
        (r"^mtp\.0\.main_norm\.", "hidden_norm."),
        (r"^mtp\.\d+\.(?=(norm|hc_head|markov_head|confidence_head)\.)", ""),
        (r"^mtp\.", "layers."),
    )
]


def target_name(stored: str) -> str:
    return _renamed(stored, _RULES)


def drafter_name(stored: str) -> str:
    """The mtp layers under the names that other block drafters have. All else is under `target.`."""
    return _renamed(target_name(stored), _DRAFTER_RULES) if stored.startswith("mtp.") else f"target.{stored}"


def _renamed(name: str, rules: list[tuple[re.Pattern[str], str]]) -> str:
    for pattern, replacement in rules:
        name = pattern.sub(replacement, name)
    return name

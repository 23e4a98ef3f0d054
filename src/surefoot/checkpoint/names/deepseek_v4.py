"""The tensor names of DeepSeek-V4's releases, and of the blend that transformers saves."""

from surefoot.checkpoint.weights import WeightsMapper

_LAYERS = (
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
TARGET_NAMES = WeightsMapper(*_LAYERS)
# The mtp layers get the names that other block drafters have, and all else goes under `target.`.
DRAFTER_NAMES = WeightsMapper(
    (r"^(?!mtp\.)", "target."),
    *_LAYERS,
    (r"^mtp\.0\.main_proj\.", "fc."),
    (r"^mtp\.0\.main_norm\.", "hidden_norm."),
    (r"^mtp\.\d+\.(?=(norm|hc_head|markov_head|confidence_head)\.)", ""),
    (r"^mtp\.", "layers."),
)

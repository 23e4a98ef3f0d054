"""The tensor names of Inkling's releases."""

from surefoot.checkpoint.weights import WeightsMapper

# The tensors called w13, whose gate and up rows alternate, have no counterpart.
NAMES = WeightsMapper(
    (r"^model\.llm\.unembed\b", "lm_head"),
    (r"^model\.llm\.", "model."),
    (r"^model\.embed\b", "model.embed_tokens"),
    (r"^model\.embed_norm\.", "model.embed_tokens.embed_norm."),
    (r"^model\.visual\.", "model.vision_tower."),
    (r"^model\.audio\.", "model.audio_tower."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.mlp_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.w([qkvro])_(?:du|dv|ud)\b", r".\1_proj"),
    (r"_sconv\.weight$", "_sconv.conv1d.weight"),
    (r"\.w2_md\b", ".down_proj"),
    (r"\.(?:shared_)?w2_weight$", ".down_proj"),
    (r"\.shared_w13_weight$", ".w13_weight"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
)

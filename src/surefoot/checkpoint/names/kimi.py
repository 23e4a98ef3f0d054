"""The tensor names of Kimi's releases."""

from surefoot.checkpoint.weights import WeightsMapper

NAMES = WeightsMapper(
    (r"^language_model\.", ""),
    (r"^(?=vision_tower\.|mm_projector\.)", "model.visual."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\b", ".gate_proj"),
    (r"\.w2\b", ".down_proj"),
    (r"\.w3\b", ".up_proj"),
    (r"self_attn\.(?=f_[ab]_proj|dt_bias|A_log)", "self_attn.forget_gate."),
)

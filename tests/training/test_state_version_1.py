"""Folders in format version 1 must keep opening. This one is made without the product's code. Do not update it."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

# For a target of width 64, 4 heads of 16, a vocabulary of 320 and 6 layers, of which 3 are aux layers.
LAYER = {
    "input_layernorm.weight": (64,),
    "post_attention_layernorm.weight": (64,),
    **{f"self_attn.{part}_proj.weight": (64, 64) for part in "qkvo"},
    **{f"self_attn.{part}_norm.weight": (16,) for part in "qk"},
    **{f"mlp.{part}_proj.weight": (128, 64) for part in ("gate", "up")},
    "mlp.down_proj.weight": (64, 128),
}
BACKBONE = {
    "fc.weight": (64, 192),
    "hidden_norm.weight": (64,),
    "norm.weight": (64,),
    **{f"layers.{index}.{name}": shape for index in (0, 1) for name, shape in LAYER.items()},
}
EXTRAS = {
    "dflash": {},
    "dflash2": {
        **{
            f"layers.{index}.{part}_conv.{name}": shape
            for index in (0, 1)
            for part in ("attention", "mlp")
            for name, shape in {"base_kernel": (2, 2, 64), "kernel_projection.weight": (16, 64)}.items()
        },
        "candidate_selector.predecessor_codebook.weight": (320, 64),
        "candidate_selector.successor_codebook.weight": (320, 64),
        "candidate_selector.hidden_projection.weight": (64, 64),
    },
    "dspark": {
        "markov_head.markov_w1.weight": (320, 64),
        "markov_head.markov_w2.weight": (320, 64),
        "confidence_head.proj.weight": (1, 128),
        "confidence_head.proj.bias": (1,),
    },
}


def optimizer_shapes(name, shape):
    if shape[0] == 320:
        return {"squares": (320,)}
    if len(shape) != 2 or name.startswith("confidence_head"):
        return {"mean": shape, "variance": shape}
    moment, square = (shape[1] // 64, shape[0], 64), (shape[1] // 64, 64, 64)
    return {"mean": moment, "variance": moment, "basis": square, "covariance": square}


def write_version_1(folder, model, method):
    weights = load_file(model / "model.safetensors")
    digest = hashlib.sha256(b"".join(weights[f"{name}.weight"].numpy().tobytes() for name in ("model.norm", "lm_head")))
    marker = {"format_version": 1, "model": str(model), "model_digest": digest.hexdigest(), "prompts_digest": None}
    marker |= {"method": method, "num_speculative_tokens": 3, "layers": 2, "seed": 0}
    (folder / "surefoot-training.json").write_text(json.dumps(marker))

    (folder / "training/replies").mkdir(parents=True)
    tensors = {f"{number}.token_ids": torch.arange(10, 210) for number in (0, 1)}
    tensors |= {f"{number}.streams": torch.ones(199, 4, 64, dtype=torch.bfloat16) for number in (0, 1)}
    facts = {"seconds": 40.0, "replies": [{"number": n, "held_out": n == 0, "prompt_length": 5} for n in (0, 1)]}
    save_file(tensors, folder / "training/replies/000000.safetensors", {"facts": json.dumps(facts)})

    state = {"drafter.tap_scale": torch.full((192,), 2.0)}
    for name, shape in (BACKBONE | EXTRAS[method]).items():
        state[f"drafter.{name}"] = torch.full(shape, 0.25)
        state |= {f"optimizer.{name}.{key}": torch.ones(each) for key, each in optimizer_shapes(name, shape).items()}
    facts = {"steps": 500, "replies_drawn": 1500, "seconds": 60.5}
    save_file(state, folder / "training/state.safetensors", {"facts": json.dumps(facts)})


@pytest.mark.parametrize("method", EXTRAS)
def test_version_1_is_published_and_trained_further(cycling, train, tmp_path, method):
    write_version_1(tmp_path, cycling, method)
    outcome = train(tmp_path, method, seconds=90, prompts_file=None)
    assert (outcome.steps, outcome.reply_tokens) == (500, 390)
    assert load_file(tmp_path / "model.safetensors")["fc.weight"].eq(0.5).all()
    config = json.loads((tmp_path / "config.json").read_text())
    fields = config.get("dflash_config", config)
    assert (fields["target_layer_ids"], fields["mask_token_id"], config["rope_theta"]) == ([-1, 3, 4], 319, 1e6)
    assert train(tmp_path, method, seconds=100, prompts_file=None).steps == 502

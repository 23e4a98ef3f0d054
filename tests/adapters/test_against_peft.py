"""Adapters that PEFT itself has made and saved."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.families import tiny_family, write_family
from support.oracle import largest_error, load_oracle

peft = pytest.importorskip("peft")

FLAGS = {"enable_lora": True, "dtype": "float32", "prompt_len": 70, "cudagraph_capture_sizes": [64]}
PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.1\..*up_proj": 16}, "alpha_pattern": {r"0\.mlp\.down_proj": 3}}
VARIANTS = {
    "defaults": ("LlamaForCausalLM", {}),
    "patterns and rsLoRA": ("LlamaForCausalLM", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "one layer": ("Qwen2ForCausalLM", {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]}),
    "embeddings and head": ("Qwen3ForCausalLM", {"target_modules": ["embed_tokens", "lm_head"], "r": 3}),
    "latent": ("Glm4MoeLiteForCausalLM", {"target_modules": r".*self_attn\..*(proj|mqa)"}),
    "recurrent": ("Qwen3_5ForConditionalGeneration", {"target_modules": "all-linear"}),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_peft(tmp_path, variant):
    architecture, config = VARIANTS[variant]
    model = tiny_family(architecture)
    torch.manual_seed(0)
    oracle = peft.get_peft_model(load_oracle(model), peft.LoraConfig(init_lora_weights=False, **config)).eval()
    for name, tensor in oracle.state_dict().items():
        tensor *= 0.1 if "lora_embedding_A" in name else 1
    oracle.save_pretrained(tmp_path)
    assert largest_error(model, adapter=tmp_path, oracle=oracle, **FLAGS) < 1e-4
    assert largest_error(model, oracle=oracle, **FLAGS) > 0.01


def test_an_adapter_of_each_expert_equals_the_merged_weights(tmp_path):
    """PEFT now stacks the experts, but its earlier versions saved a pair of factors for each."""
    model, merged = (write_family(tmp_path / name, "Qwen3_5MoeForCausalLM") for name in ("base", "merged"))
    adapter = write_adapter(tmp_path / "adapter", model, modules=("_proj", "gate"))
    factors, weights = load_file(adapter / "adapter_model.safetensors"), load_file(merged / "model.safetensors")
    assert any(".experts.7." in name for name in factors)
    for name, down in factors.items():
        if "lora_A" in name:
            up = factors[name.replace("lora_A", "lora_B")]
            weights[name.removeprefix("base_model.model.").replace("lora_A.", "")] += 2 * up @ down
    save_file(weights, merged / "model.safetensors", metadata={"format": "pt"})
    assert largest_error(model, adapter=adapter, oracle=load_oracle(merged), **FLAGS) < 1e-4

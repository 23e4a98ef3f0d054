"""Adapters that PEFT itself has made and saved."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import engine_for
from support.families import tiny_family, write_family
from support.oracle import largest_error, load_oracle
from support.tiny import write_tiny_llama

FLAGS = {"enable_lora": True, "dtype": "float32", "prompt_len": 70, "cudagraph_capture_sizes": [64]}
PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.1\..*up_proj": 16}, "alpha_pattern": {r"0\.mlp\.down_proj": 3}}
STACKS = {"target_parameters": ["experts.gate_up_proj", "1.mlp.experts.down_proj"], "rank_pattern": {"down_proj": 3}}
VARIANTS = {
    "defaults": ("LlamaForCausalLM", {}),
    "patterns and rsLoRA": ("LlamaForCausalLM", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "one layer": ("Qwen2ForCausalLM", {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]}),
    "embeddings and head": ("Qwen3ForCausalLM", {"target_modules": ["embed_tokens", "lm_head"], "r": 3}),
    "latent": ("Glm4MoeLiteForCausalLM", {"target_modules": r".*self_attn\..*(proj|mqa)"}),
    "fused": ("Phi3ForCausalLM", {"target_modules": "all-linear"}),
    "nested": ("Mistral3ForConditionalGeneration", {"target_modules": "all-linear"}),
    "recurrent": ("Qwen3_5ForConditionalGeneration", {"target_modules": "all-linear"}),
    "stacks of experts": ("GptOssForCausalLM", {"target_modules": "all-linear", **STACKS}),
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


@pytest.fixture(scope="module")
def engine(tiny):
    with engine_for(tiny, enable_lora=True, enforce_eager=True, max_num_seqs=1) as engine:
        yield engine


WHOLE_NAMES = [f"model.layers.{layer}.{name}" for layer in range(12) for name in ("self_attn.q_proj", "mlp.up_proj")]
SELECTIONS = [
    {"target_modules": ["q_proj"]},
    {"target_modules": None},
    {"target_modules": ["_proj", "self_attn.v_proj", "1.mlp.up_proj", "lm_head"]},
    {"target_modules": r"(?!.*mlp).*[qkd]\w*_proj"},
    {"target_modules": r".*q_proj|k_proj|model\.embed", "layers_to_transform": None},
    {"target_modules": "all-linear"},
    {"target_modules": "ALL-LINEAR", "exclude_modules": ["o_proj", "model.layers.0.mlp.up_proj", "_proj"]},
    {"exclude_modules": r".*\.0\..*|v_proj"},
    {"layers_to_transform": 0},
    {"layers_to_transform": []},
    {"layers_to_transform": [1], "layers_pattern": "layers"},
    {"layers_to_transform": [1, 7], "layers_pattern": ["blocks", "l.*s"]},
    {"target_modules": ["embed_tokens", "lm_head", "v_proj", WHOLE_NAMES[0]], "layers_to_transform": [1]},
    {"target_modules": WHOLE_NAMES, "layers_to_transform": [1]},
    {"r": 2, "rank_pattern": {"_proj": 3, r"\w+": 4}, "alpha_pattern": {"^model.layers.1.*": 3, "q_proj": 5}},
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fields", SELECTIONS, ids=range(len(SELECTIONS)))
def test_the_config_picks_and_scales_the_tensors_as_in_peft(tiny, engine, tmp_path, fields, caplog):
    write_adapter(tmp_path, tiny, modules=("_proj", "embed_tokens", "lm_head"), **fields)
    oracle = peft.PeftModel.from_pretrained(load_oracle(tiny), tmp_path).base_model.model
    layers = {name: layer for name, layer in oracle.named_modules() if hasattr(layer, "lora_A")}
    factors = engine.loras.read(tmp_path, "adapter").factors
    assert factors.keys() == layers.keys()
    assert ("they have no effect" in caplog.text) == (len(factors) < 16)
    for name, (down, up) in factors.items():
        update = layers[name].get_delta_weight("default")
        torch.testing.assert_close(up @ down, update.T if "embed" in name else update)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_is_tied_as_the_model_is(tmp_path):
    model = write_tiny_llama(tmp_path / "model", tie_word_embeddings=True)
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["embed_tokens"], ensure_weight_tying=True)
    oracle = peft.get_peft_model(load_oracle(model), config).eval()
    oracle.base_model.model.model.embed_tokens.lora_embedding_A["default"].data *= 0.1
    oracle.save_pretrained(tmp_path)
    assert "lm_head" not in json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    assert largest_error(model, adapter=tmp_path, oracle=oracle, **FLAGS) < 1e-4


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

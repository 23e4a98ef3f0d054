"""What the releases of DeepSeek-V3, Kimi-K2 and GLM-4.5 have that transformers does not save."""

import pytest
import torch

from support.engines import params, reference
from support.families import tiny_family, write_family
from support.oracle import largest_error, load_oracle
from support.plain_chains import PlainMtp, add_to_checkpoint
from support.scaled_weights import PROJECTIONS, QWEN_FP8, fp8_config, write_scaled
from surefoot import LLM, ConfigError

V3, GLM = "DeepseekV3ForCausalLM", "Glm4MoeForCausalLM"


def test_kimi_k2_in_fp8_matches_transformers_on_its_expansion(tmp_path):
    fields = {"model_type": "kimi_k2", "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    scaled, expanded = write_scaled(tiny_family(V3), tmp_path, {PROJECTIONS: QWEN_FP8}, fp8_config(), **fields)
    assert largest_error(scaled, prompt_len=40, oracle=load_oracle(expanded), dtype="float32") < 1e-4


@pytest.mark.parametrize("architecture", [V3, GLM])
def test_mtp_modules_are_skipped_and_a_layer_that_the_config_does_not_count_is_refused(tmp_path, architecture):
    write_family(tmp_path, architecture, dtype=torch.bfloat16)
    names = [f"model.layers.{index}.{name}.weight" for index in (2, 3) for name in ("eh_proj", "enorm")]
    add_to_checkpoint(tmp_path, dict.fromkeys(names, torch.ones(3)))
    prompts = [("A prompt", params())]
    assert reference(tmp_path, prompts) == reference(tiny_family(architecture), prompts)
    with pytest.raises(ConfigError, match=r"does not use: 'model\.layers\.1\."):
        LLM(tiny_family(architecture), hf_overrides={"num_hidden_layers": 1})


def test_a_fault_of_the_target_is_not_blamed_on_its_mtp(tmp_path, caplog):
    PlainMtp(load_oracle(write_family(tmp_path, V3))).save_into(tmp_path)
    add_to_checkpoint(tmp_path, {"model.norm.weight": torch.ones(3)})
    with pytest.raises(ConfigError, match=r"model\.norm\.weight has shape"):
        LLM(tmp_path)
    assert "drafter:" not in caplog.text

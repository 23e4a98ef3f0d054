import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import params
from support.tiny import write_tiny_llama
from surefoot import LLM, LoRARequest, RequestError

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def refuses(tiny, adapters):
    """After each refusal, the engine still gives the same reply for a good adapter."""
    with LLM(tiny, enable_lora=True, max_num_seqs=2, max_num_batched_tokens=8) as llm:

        def reply(folder):
            return llm.generate("A prompt", params(), lora_request=LoRARequest("name", 1, folder))[0].outputs

        def refuses(folder, message):
            with pytest.raises(RequestError, match=message):
                reply(folder)
            assert reply(adapters[0]) == before

        before = reply(adapters[0])
        yield refuses


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("target_parameters", ["experts.down_proj"]),
        ("a_later_variant", {"on": 1}),
        ("alpha_pattern", {"(": 1}),
        ("lora_alpha", "16"),
    ],
)
def test_a_feature_that_is_lacking(tiny, refuses, tmp_path, field, value):
    refuses(write_adapter(tmp_path, tiny, **{field: value}), f"{field} is ")


def test_too_high_a_rank(tiny, refuses, tmp_path):
    refuses(write_adapter(tmp_path, tiny, rank=17), "has rank 17 in .*, and max_lora_rank is 16")


@pytest.mark.parametrize(
    ("other", "message"), [({"hidden_size": 32}, "has factors of"), ({"num_hidden_layers": 3}, "layers.2")]
)
def test_an_adapter_for_another_model(refuses, tmp_path, other, message):
    adapter = write_adapter(tmp_path / "adapter", write_tiny_llama(tmp_path / "model", **other))
    refuses(adapter, f"{message}.*made for this model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{QUERIES}.lora_B.weight"), "only one of the two factors"),
        (lambda tensors: tensors[f"{QUERIES}.lora_A.weight"].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors.update({"base_model.model.lm_head.weight": torch.ones(320, 64)}), "replaces the"),
        (dict.clear, "has no LoRA tensors"),
    ],
)
def test_damaged_tensors(tiny, refuses, tmp_path, damage, message):
    tensors = load_file(file := write_adapter(tmp_path, tiny) / "adapter_model.safetensors")
    damage(tensors)
    save_file(tensors, file)
    refuses(tmp_path, message)


def test_files_that_are_cut_off_pickled_or_missing(tiny, refuses, tmp_path):
    file = write_adapter(tmp_path, tiny) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    refuses(tmp_path, "cut off or damaged")
    file.rename(tmp_path / "adapter_model.bin")
    refuses(tmp_path, "Pickled files are never loaded")
    refuses(tiny, "has no adapter_config.json")
    refuses(tmp_path / "nowhere", "There is no folder")


def test_an_adapter_without_the_option(tiny, adapters):
    with LLM(tiny, enforce_eager=True) as llm, pytest.raises(RequestError, match="enable_lora"):
        llm.generate("A prompt", lora_request=LoRARequest("name", 1, adapters[0]))

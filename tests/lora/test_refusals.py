import os
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import params
from support.tiny import write_tiny_llama
from surefoot import LLM, LoRARequest, RequestError
from surefoot.checkpoint.lora import MAX_CONFIG_BYTES
from surefoot.checkpoint.patterns import first_matches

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
        ("r", 8),
        ("r", None),
        ("target_modules", ["c_attn"]),
        ("target_modules", [7]),
        ("layers_to_transform", "0"),
        ("layers_pattern", "layers"),
    ],
)
def test_a_feature_that_is_lacking(tiny, refuses, tmp_path, field, value):
    refuses(write_adapter(tmp_path, tiny, **{field: value}), f"{field} is ")


def test_a_rank_pattern_that_is_not_the_tensors(tiny, refuses, tmp_path):
    refuses(write_adapter(tmp_path, tiny, rank_pattern={"v_proj": 2}), "rank_pattern.v_proj is 2, but .* rank 4")


@pytest.mark.parametrize(
    "field", ["target_modules", "exclude_modules", "layers_pattern", "rank_pattern", "alpha_pattern"]
)
def test_a_pattern_that_is_invalid_or_endless(tiny, refuses, tmp_path, monkeypatch, field):
    monkeypatch.setattr("surefoot.checkpoint.patterns.MOST_CPU_SECONDS", 0.1)
    for pattern, message in (("(.*)*X", "takes over 0.1 s"), ("a{99999999999}", "invalid"), ("[z-a]", "invalid")):
        value = {pattern: 4} if field in ("rank_pattern", "alpha_pattern") else pattern
        adapter = write_adapter(tmp_path, tiny, layers_to_transform=[0], **{field: value})
        refuses(adapter, f"{field} is .*{message}")


def test_many_patterns_are_bounded_together_and_other_threads_go_on(monkeypatch):
    names = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(20_000)]
    patterns = [rf"(.*\.)?({name})$" for name in names]
    assert [found[0] for found in first_matches(patterns[:300], names[:300], whole=False)] == list(range(300))
    monkeypatch.setattr("surefoot.checkpoint.patterns.MOST_CPU_SECONDS", 0.3)
    used = time.thread_time()
    with pytest.raises(ValueError, match=r"takes over 0\.3 s"):
        first_matches(patterns, names, whole=False)
    assert time.thread_time() - used < 0.15  # So it held the GIL no longer.


def test_the_size_of_the_config(tiny, refuses, tmp_path):
    file = write_adapter(tmp_path, tiny, use_dora=True) / "adapter_config.json"
    file.write_text(file.read_text().ljust(MAX_CONFIG_BYTES))
    refuses(tmp_path, "use_dora is")
    file.write_text(file.read_text() + " ")
    refuses(tmp_path, "over the limit of 16 MiB")


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_pipe(tiny, refuses, tmp_path, name):
    (write_adapter(tmp_path, tiny) / name).unlink()
    os.mkfifo(tmp_path / name)
    refuses(tmp_path, f"{name} is a pipe")


@pytest.mark.parametrize("renamed", [".", "layers.1."], ids=["all", "some"])
def test_modules_under_a_prefix_that_the_model_lacks(tiny, refuses, tmp_path, renamed):
    file = write_adapter(tmp_path, tiny) / "adapter_model.safetensors"
    tensors = load_file(file).items()
    save_file({name.replace("layers", "tower.layers", renamed in name): each for name, each in tensors}, file)
    refuses(tmp_path, "tower.layers.* which adapts nothing")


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

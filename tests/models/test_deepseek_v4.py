"""DeepSeek-V4 against transformers in each layout, and what its windows and compressed KV add to the promise."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.chats import encode_chat
from support.engines import CYCLE, FIXED_DRAFTS, engine_for, params, play, random_ids, reference
from support.families import tiny_family, write_family
from support.families.deepseek_v4 import ARCHITECTURE
from support.oracle import largest_error, load_oracle
from support.scaled_weights import (
    DEEPSEEK_BASE_FP8,
    DEEPSEEK_FP8,
    DEEPSEEK_MXFP4,
    ROUTED_EXPERTS,
    fp8_config,
    write_scaled,
)
from surefoot import LLM, ConfigError
from surefoot.bulk.settings import model_digests
from surefoot.tokenizer.tokenizer import Tokenizer

VARIANTS = {
    "released groups and window": {"compress_rate_hca": 128, "sliding_window": 128, "rope_scaling": None},
    "saved": {"layout": "saved", "hc_mult": 3, "num_hash_layers": 2},
    "stacked, tied": {"layout": "stacked", "tie_word_embeddings": True, "compress_rate_csa": 6},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    assert largest_error(write_family(tmp_path, ARCHITECTURE, **VARIANTS[variant])) < 1e-4


@pytest.mark.parametrize("experts", ["fp4", "fp8"])
def test_the_released_fp8_and_mxfp4_match_transformers_on_their_expansion(tmp_path, experts):
    linears = DEEPSEEK_FP8 if experts == "fp4" else DEEPSEEK_BASE_FP8
    styles = {ROUTED_EXPERTS: DEEPSEEK_MXFP4 if experts == "fp4" else linears}
    styles[r"(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d)\.weight$"] = linears
    source = write_family(tmp_path / "source", ARCHITECTURE)
    scaled, expanded = write_scaled(source, tmp_path, styles, fp8_config(scale_fmt="ue8m0"), expert_dtype=experts)
    assert largest_error(scaled, prompt_len=60, oracle=load_oracle(expanded), dtype="float32") < 1e-4


def test_a_release_has_no_chat_template_and_gets_ours(tmp_path):
    write_family(tmp_path, ARCHITECTURE)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    turns = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")]
    messages = [{"role": role, "content": content, "reasoning": "r"} for role, content in turns]
    tokenizer = Tokenizer.open(str(tmp_path))

    def render(messages, **options):
        return (
            tokenizer.decode(encode_chat(tokenizer, messages, **options)).replace("\uff5c", "|").replace("\u2581", "_")
        )

    earlier = "<|begin_of_sentence|>S<|User|>a\n\nb<|Assistant|></think>c<|end_of_sentence|><|User|>d<|Assistant|>"
    assert render(messages) == earlier + "</think>"
    assert render(messages, template_kwargs={"thinking": True}) == earlier + "<think>"
    # Users' outputs that were begun before the template had tools hold this digest.
    engine = SimpleNamespace(tokenizer=tokenizer, info=SimpleNamespace(model_config={}, weights_digest=""))
    assert model_digests(engine)["chat_template"].startswith("38a49aa8606f8daf")


def test_an_adapter_under_the_released_names_matches_transformers_with_it_merged(tmp_path):
    model = write_family(tmp_path / "base", ARCHITECTURE)
    adapter = write_adapter(
        tmp_path / "adapter", model, modules=("_a", "_b", "wkv", "wgate", "_proj", "w1", "w2", "w3")
    )
    file = write_family(tmp_path / "merged", ARCHITECTURE) / "model.safetensors"
    tensors, factors = load_file(file), load_file(adapter / "adapter_model.safetensors")
    for name in (name for name in factors if ".lora_A." in name):
        update = factors[name.replace("lora_A", "lora_B")] @ factors[name]
        tensors[name.removeprefix("base_model.model.").replace("lora_A.", "")] += 2 * update
    save_file(tensors, file, {"format": "pt"})
    assert largest_error(model, 60, adapter, load_oracle(file.parent), enable_lora=True, enforce_eager=True) < 1e-4


def test_torch_attention_matches_transformers():
    assert largest_error(tiny_family(ARCHITECTURE), prompt_len=40, dtype="float32", attention_backend="torch") < 1e-4


@pytest.mark.parametrize("block_size", [16, 48])
def test_prompts_that_part_within_a_group_share_their_blocks(block_size):
    """The group of tokens 96 to 119 begins in a shared block."""
    model, shared = tiny_family(ARCHITECTURE), random_ids(115)
    prompts = [(shared + random_ids(12, index), params(index)) for index in range(4)]
    with engine_for(model, block_size=block_size, max_num_seqs=4, cudagraph_capture_sizes=[4]) as engine:
        assert play(engine, prompts[:1]) + play(engine, prompts[1:]) == reference(model, prompts)
        assert engine.stats().counters.prefix_cache_hits >= 3 * 96


def test_rejected_drafts_and_preemption_leave_nothing_behind():
    model, prompts = (
        tiny_family(ARCHITECTURE),
        [(CYCLE[: 60 + 9 * index], params(index, max_tokens=50)) for index in range(3)],
    )
    drafter = {"method": "ngram", "num_speculative_tokens": 7, **FIXED_DRAFTS}
    with engine_for(model, speculative_config=drafter, num_gpu_blocks_override=12, max_num_seqs=3) as engine:
        assert play(engine, prompts) == reference(model, prompts)
        stats = engine.stats()
    assert stats.acceptance.draft_tokens > stats.acceptance.accepted_tokens + 20 and stats.counters.preemptions > 0


def test_the_kv_cache_holds_only_compressed_kv():
    with engine_for(tiny_family(ARCHITECTURE), enforce_eager=True, kv_cache_memory_bytes=1 << 14) as engine:
        # A block has four compressed entries of 32 and of 16, and room for one of the heavy layer's.
        assert engine.runner.capacity.num_blocks == (1 << 14) // (2 * (4 * (32 + 16) + 32))


def test_a_table_that_names_no_expert_is_refused(tmp_path):
    file = write_family(tmp_path, ARCHITECTURE) / "model.safetensors"
    save_file(load_file(file) | {"layers.0.ffn.gate.tid2eid": torch.full((320, 2), 8)}, file)
    with pytest.raises(ConfigError, match="tid2eid names experts outside the 8"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("compress_ratios", [0, 4]),
        ("compress_ratios", [0, 2, 1]),
        ("compress_ratios", [0, 0, 0]),
        ("scoring_func", "sigmoid"),
        ("num_key_value_heads", 2),
        ("o_groups", 3),
        ("hc_mult", 9),
        ("qk_rope_head_dim", 7),
        ("index_head_dim", 4),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, field, value):
    config = json.loads((tiny_family(ARCHITECTURE) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(ConfigError, match=f"{field} is "):
        LLM(tmp_path)

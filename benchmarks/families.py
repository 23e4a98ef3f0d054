"""One request's decode in each family, at real layer shapes, as a share of the machine's read bandwidth.

usage: python benchmarks/families.py [NAME ...]

The weights are random, and the large models have fewer layers. Only the tokenizer is downloaded.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from limits import measure

from surefoot import LLM, SamplingParams
from surefoot.checkpoint import Checkpoint
from surefoot.engine.loading import DummySource

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32


def shapes(architecture: str, vocab: int, hidden: int, mlp: int, layers: int, heads: tuple[int, int], **more: object):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return {"architectures": [f"{architecture}ForCausalLM"], **sizes, **more}


def experts(count: int, chosen: int, width: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 1}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
MODELS = {
    "Qwen2.5-0.5B": shapes("Qwen2", 151936, 896, 4864, 24, (14, 2), tie_word_embeddings=True),
    "Qwen3-0.6B": shapes("Qwen3", 151936, 1024, 3072, 28, (16, 8), tie_word_embeddings=True),
    "Qwen3-30B-A3B": shapes("Qwen3Moe", 151936, 2048, 6144, 4, (32, 4), head_dim=128, **experts(128, 8, 768)),
    "DeepSeek-V2-Lite": shapes("DeepseekV2", 102400, 2048, 10944, 5, (16, 16), **LATENT, **experts(64, 6, 1408))
    | {"qk_nope_head_dim": 128, "v_head_dim": 128},
    "GLM-4.7-Flash": shapes("Glm4MoeLite", 154880, 2048, 10240, 5, (20, 20), **LATENT, **experts(64, 4, 1536))
    | {"qk_nope_head_dim": 192, "v_head_dim": 256, "q_lora_rank": 768},
    "Qwen3.5-0.8B": shapes("Qwen3_5", 248320, 1024, 3584, 24, (8, 2), **DELTA, tie_word_embeddings=True)
    | {"linear_num_value_heads": 16},
    "Qwen3.5-35B-A3B": shapes("Qwen3_5Moe", 248320, 2048, 512, 4, (16, 2), **DELTA, **experts(256, 8, 512))
    | {"linear_num_value_heads": 32, "shared_expert_intermediate_size": 512},
}


def unread_bytes(config: dict) -> int:
    """The weights that a token does not read: untied embeddings, and the experts that it did not choose."""
    tables = config["vocab_size"] * config["hidden_size"] * (not config.get("tie_word_embeddings"))
    idle = 0
    if "num_experts" in config:
        expert = 3 * config["hidden_size"] * config["moe_intermediate_size"]
        layers = config["num_hidden_layers"] - config.get("first_k_dense_replace", 0)
        idle = layers * (config["num_experts"] - config["num_experts_per_tok"]) * expert
    return 2 * (tables + idle)


def seconds_a_token(llm: LLM) -> float:
    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        llm.generate([5], SamplingParams(temperature=1, seed=0, max_tokens=tokens, ignore_eos=True))
        return time.perf_counter() - began

    return sorted((seconds(1 + TOKENS) - seconds(1)) / TOKENS for _ in range(3))[1]


def main() -> None:
    limit = measure().read_gb_per_s
    print(
        f"The limit is {limit:.1f} GB/s.\n\n"
        "| Shapes | Layers | MB a token | Tokens/s | Of the limit |\n|---|---|---|---|---|"
    )
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(MODELS[name]))
            with LLM(folder, tokenizer=TOKENIZER, load_format="dummy", max_model_len=256, max_num_seqs=1) as llm:
                seconds = seconds_a_token(llm)
            size = DummySource(Checkpoint.open(folder), "auto").weight_bytes - unread_bytes(MODELS[name])
        share, layers = size / seconds / 1e9 / limit, MODELS[name]["num_hidden_layers"]
        print(f"| {name} | {layers} | {size / 1e6:,.0f} | {1 / seconds:.1f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()

"""Decode and prefill on a GPU in each graph mode, as shares of the card's measured limits, beside transformers.

The model has the shapes of Llama 3.1 8B and random weights, so nothing is downloaded.
usage: python benchmarks/gpu.py [--layers N] [--no-baseline] [--device cpu]
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from surefoot import LLM, SamplingParams
from surefoot.config.speculative import NO_DRAFTS

MODES = ("NONE", "PIECEWISE", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE", "FULL")
SHORT_PROMPT = 16


def write_model(folder: Path, layers: int, shrink: int) -> dict:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128256 // shrink,
        "hidden_size": 4096 // shrink,
        "intermediate_size": 14336 // shrink,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return config


class Bench:
    def __init__(self, folder: Path, config: dict, device: str, shrink: int) -> None:
        self.folder, self.device, self.shrink = folder, device, shrink
        self.long_prompt, self.reply = 2048 // shrink, 128 // shrink
        hidden = config["hidden_size"]
        self.layer_weights = config["num_hidden_layers"] * hidden * (2.5 * hidden + 3 * config["intermediate_size"])
        self.step_bytes = 2 * (self.layer_weights + hidden * config["vocab_size"])

    def seconds(self, work: Callable[[], object], warm_ups: int = 1) -> float:
        times = []
        for _ in range(warm_ups + 3):
            began = time.perf_counter()
            work()
            getattr(torch, self.device).synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[warm_ups:])

    def limits(self) -> tuple[float, float]:
        """Bytes read, and bfloat16 operations, in a second."""
        side = 8192 // self.shrink
        memory = torch.ones(16 * side * side, device=self.device)
        square = torch.randn(side, side, device=self.device).bfloat16()
        reading = self.seconds(lambda: [memory.sum() for _ in range(10)])
        multiplying = self.seconds(lambda: [square @ square for _ in range(10)])
        return 10 * memory.nbytes / reading, 20 * side**3 / multiplying

    def speeds(self, generate: Callable[[int, int], object], warm_ups: int = 1) -> tuple[float, float]:
        """Tokens a second of decode and of prefill. `generate` takes the lengths of a prompt and its reply."""
        longer = self.seconds(lambda: generate(SHORT_PROMPT, 2 * self.reply), warm_ups)
        shorter = self.seconds(lambda: generate(SHORT_PROMPT, self.reply), warm_ups)
        prefill = self.seconds(lambda: generate(self.long_prompt, 1))
        return self.reply / (longer - shorter), self.long_prompt / prefill

    def ours(self, mode: str) -> tuple[tuple[float, float], list]:
        flags = {"max_num_seqs": 4, "num_gpu_blocks_override": 1024, "enable_prefix_caching": False}
        with LLM(
            self.folder,
            load_format="dummy",
            device=self.device,
            compilation_config={"cudagraph_mode": mode},
            speculative_config=NO_DRAFTS,
            **flags,
        ) as llm:

            def generate(prompt: int, reply: int) -> object:
                return llm.generate([7] * prompt, SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True))

            # Long enough to span segments of keys. It runs alone without graphs, and in a crowd with them.
            lengths = (600,) if mode == "NONE" else (600, 30, 300)
            prompts = [[index % 251 for index in range(length)] for length in lengths]
            answer = llm.generate(prompts, SamplingParams(seed=1, logprobs=2, ignore_eos=True))[0].outputs
            return self.speeds(generate), answer

    def baseline(self) -> tuple[float, float]:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(self.folder)
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

        # With a static cache, `generate` has torch.compile make CUDA graphs of the decode step.
        def generate(prompt: int, reply: int) -> object:
            ids = torch.full((1, prompt), 7, device=self.device)
            lengths = {"max_new_tokens": reply, "min_new_tokens": reply}
            return model.generate(ids, do_sample=False, cache_implementation="static", pad_token_id=0, **lengths)

        return self.speeds(generate, warm_ups=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--device", default="cuda", help="cpu shrinks everything 16 times, only to try this script.")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU.")
    shrink = 1 if args.device == "cuda" else 16
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), write_model(Path(folder), args.layers, shrink), args.device, shrink)
        bandwidth, flops = bench.limits()
        name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
        print(f"{name}: {bandwidth / 1e9:,.0f} GB/s, {flops / 1e12:,.1f} TFLOPS\n")
        print("| | Decode tokens/s | Of bandwidth | Prefill tokens/s | Of FLOPS | Same answer |\n" + "|---" * 6 + "|")

        def report(label: str, speeds: tuple[float, float], same: str) -> None:
            decode, prefill = speeds
            shares = decode * bench.step_bytes / bandwidth, prefill * 2 * bench.layer_weights / flops
            print(
                f"| {label} | {decode:.1f} | {shares[0]:.0%} | {prefill:,.0f} | {shares[1]:.0%} | {same} |", flush=True
            )
            gc.collect()

        answers = []
        for mode in MODES:
            speeds, answer = bench.ours(mode)
            answers.append(answer)
            report(mode, speeds, "yes" if answer == answers[0] else "NO")
        if not args.no_baseline:
            report("transformers, compiled", bench.baseline(), "")


if __name__ == "__main__":
    main()

"""One request's decode in each family, at real layer shapes, as a share of the machine's read bandwidth.

The configs in shapes/ are the real ones, with fewer layers and experts where the model is large. The weights are
random, and only the tokenizer is downloaded.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from limits import measure

from surefoot import LLM, SamplingParams
from surefoot.quantization.weight import Weight

SHAPES = Path(__file__).with_name("shapes")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 24
TURNS = 3
MATMULS = ("linear", "grouped_gemm")


def decode(llm: LLM, tokens: int) -> float:
    began = time.perf_counter()
    llm.generate([5], SamplingParams(temperature=1, seed=0, max_tokens=tokens, ignore_eos=True))
    return time.perf_counter() - began


def bytes_a_token(llm: LLM) -> int:
    """Of the weights that the matmuls of one eager step read, without their padding."""
    runner, sizes = llm._engine.core.runner, []

    def note(weight: Weight, matrices: int = 1) -> None:
        sizes.append(matrices * weight.outputs * weight.format.row_bytes(weight.inputs))

    with (
        patch.object(runner.graph_runners[0]._catalog, "find", lambda key: None),
        patch.object(runner.backend.ops, "linear", lambda _, weight, *rest: note(weight)),
        patch.object(runner.backend.ops, "grouped_gemm", lambda _, stack, chosen, *rest: note(stack, chosen.numel())),
    ):
        decode(llm, 1)
    return sum(sizes)


def row(name: str, mode: str) -> str:
    config = json.loads((SHAPES / f"{name}.json").read_text())
    flags = {"max_model_len": 256, "max_num_seqs": 1, "compilation_config": {"cudagraph_mode": mode}}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SHAPES / f"{name}.json", Path(folder, "config.json"))
        with LLM(folder, tokenizer=TOKENIZER, load_format="dummy", cudagraph_capture_sizes=[1], **flags) as llm:
            # The machine's speed drifts, so the limit is taken on both sides.
            limits = [measure().read_gb_per_s]
            seconds = statistics.median(decode(llm, TOKENS) / TOKENS for _ in range(TURNS))
            limit = statistics.mean([*limits, measure().read_gb_per_s])
            with llm._engine.core.runner.backend.time_ops() as times:
                profiled = decode(llm, TOKENS)
            breaks = llm.graph_report()["runners"]["target"]["breaks_per_graph"]
            size = bytes_a_token(llm)
    spent = {op: (each.working_seconds + each.waiting_seconds) / profiled for op, each in times.ops.items()}
    in_breaks = times.python_seconds / profiled + sum(
        share for op, share in spent.items() if breaks and "attention" in op
    )
    cells = (
        name,
        config.get("text_config", config)["num_hidden_layers"],
        f"{size / 1e6:,.0f}",
        f"{1 / seconds:.1f}",
        f"{limit:.1f}",
        f"{size / seconds / 1e9 / limit:.0%}",
        f"{sum(spent.get(op, 0) for op in MATMULS):.0%}",
        f"{breaks}: {in_breaks:.1%}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Files in shapes/; all by default.")
    parser.add_argument("--mode", default="FULL", help="The graph mode.")
    arguments = parser.parse_args()
    print(
        "| Shapes | Layers | MB a token | Tokens/s | The limit, GB/s | Share of it | In matmuls | Breaks: their time |"
    )
    print("|---" * 8 + "|")
    for name in arguments.names or sorted(path.stem for path in SHAPES.glob("*.json")):
        print(row(name, arguments.mode), flush=True)


if __name__ == "__main__":
    main()

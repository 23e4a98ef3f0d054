"""The rate at which one request's decode reads each family's weights, as a share of Llama's.

The configs in shapes/ are the real ones, with fewer layers and experts. Their `released_layers` is the real number of
layers, and the vocabulary is cut in the same proportion, so that the head keeps its share of a step. Enough layers
stay for a token to read about 1 GB or more, as Llama's does, or the host's work for a step would count too much.
The weights are random, and nothing is downloaded. A machine's speed drifts, so a family takes short turns with Llama.
"""

import argparse
import contextlib
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from surefoot import LLM, SamplingParams
from surefoot.bench.profile import Profile
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.config.speculative import NO_DRAFTS
from surefoot.quantization.weight import Weight

SHAPES = Path(__file__).with_name("shapes")
BASELINE = "Llama-3.1-8B"
TURN_BYTES = 3e9  # Turns are equally long, so that starting a request costs each the same share.
DRAWN_ROWS = 128
MATMULS = ("linear", "grouped_gemm")
FLAGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "speculative_config": NO_DRAFTS,
    "enable_prefix_caching": False,
    "max_model_len": 256,
    "max_num_seqs": 1,
    "cudagraph_capture_sizes": [1],
}


class Model:
    def __init__(self, llm: LLM, layers: str) -> None:
        self._llm, self._runner, self.layers = llm, llm._engine.core.runner, layers
        self.bytes_a_token = self._count_bytes()
        self._tokens = min(round(TURN_BYTES / self.bytes_a_token) + 1, FLAGS["max_model_len"] - 1)
        self._decode(self._tokens)  # Commits the pages of the KV cache.

    def gb_per_s(self) -> float:
        return self.bytes_a_token * self._tokens / self._decode(self._tokens) / 1e9

    def profile(self, turns: int) -> Profile:
        with self._runner.backend.time_ops() as times:
            seconds = sum(self._decode(self._tokens) for _ in range(turns))
        return Profile.of(times, turns * self._tokens, seconds)

    def _decode(self, tokens: int) -> float:
        began = time.perf_counter()
        self._llm.generate([5], SamplingParams(temperature=1, seed=0, max_tokens=tokens, ignore_eos=True))
        return time.perf_counter() - began

    def _count_bytes(self) -> int:
        """Of the weights that the matmuls of one eager step read, without their padding."""
        ops, sizes = self._runner.backend.ops, []

        def note(weight: Weight, matrices: int = 1) -> None:
            sizes.append(matrices * weight.outputs * weight.format.row_bytes(weight.inputs))

        with (
            patch.object(self._runner.graph_runners[0]._catalog, "find", lambda key: None),
            patch.object(ops, "linear", lambda _, weight, *rest: note(weight)),
            patch.object(ops, "grouped_gemm", lambda _, stack, chosen, *rest: note(stack, chosen.numel())),
        ):
            self._decode(1)
        return sum(sizes)


class RepeatedRows(DummyWeights):
    """Drawing every weight would take longer than all the turns, and their values do not change the speed."""

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        count = math.prod(shape[:-1])
        if count <= DRAWN_ROWS or not self._device:
            return super().read(name, shape, rows)
        drawn = super().read(name, (DRAWN_ROWS, shape[-1])).bfloat16()
        return drawn[torch.arange(count) % DRAWN_ROWS].view(shape)[rows or slice(None)]


@contextlib.contextmanager
def loaded(name: str, mode: str) -> Iterator[Model]:
    config = json.loads((SHAPES / f"{name}.json").read_text())
    text = config.get("text_config", config)
    layers, released = text["num_hidden_layers"], config.pop("released_layers")
    text["vocab_size"] = text["vocab_size"] * layers // released
    with tempfile.TemporaryDirectory() as folder, patch("surefoot.models.loader.DummyWeights", RepeatedRows):
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(folder, compilation_config={"cudagraph_mode": mode}, **FLAGS) as llm:
            yield Model(llm, f"{layers} of {released}")


def row(name: str, model: Model, llama: Model, turns: int) -> str:
    own, llamas = [], [llama.gb_per_s()]
    for _ in range(turns):
        own.append(model.gb_per_s())
        llamas.append(llama.gb_per_s())
    shares = [rate / statistics.mean(llamas[turn : turn + 2]) for turn, rate in enumerate(own)]
    low, median, high = statistics.quantiles(shares, n=4)
    profile = model.profile(2)
    rest = {op.op: op.working_ms + op.waiting_ms for op in profile.ops if op.op not in MATMULS}
    cells = (
        name,
        model.layers,
        f"{model.bytes_a_token / 1e6:,.0f}",
        f"{statistics.median(own):.1f}",
        f"{statistics.median(llamas):.1f}",
        f"{median:.0%} ({low:.0%} to {high:.0%})",
        f"{sum(rest.values()) / profile.step_ms:.1%}",
        ", ".join(f"`{op}` {rest[op] / profile.step_ms:.1%}" for op in sorted(rest, key=rest.get, reverse=True)[:2]),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Files in shapes/; all by default.")
    parser.add_argument("--mode", default="FULL", help="The graph mode.")
    parser.add_argument("--turns", type=int, default=15, help="How many each family takes.")
    arguments = parser.parse_args()
    names = arguments.names or sorted(path.stem for path in SHAPES.glob("*.json") if path.stem != BASELINE)
    with loaded(BASELINE, arguments.mode) as llama:
        print("| Shapes | Layers | MB a token | GB/s | Llama's | Share (quartiles) | Outside GEMMs | Most of that |")
        print("|---" * 8 + "|")
        for name in names:
            with loaded(name, arguments.mode) as model:
                print(row(name, model, llama, arguments.turns), flush=True)
            del model  # It holds the weights.


if __name__ == "__main__":
    main()

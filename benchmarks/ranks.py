"""One request on one rank and on two, with a thread for each: speed, memory, and time in collectives."""

import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from command_line import model_argument

from surefoot import LLM, SamplingParams
from surefoot.config.speculative import NO_DRAFTS

PARAMS = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
ROUNDS = 3


def resident_mib() -> list[int]:
    """Of this process and its children."""
    children = [pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()]
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in ("self", *children))
    return [int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) >> 10 for status in statuses]


def measure(model: str, size: int) -> str:
    with LLM(
        model, tensor_parallel_size=size, max_num_seqs=1, max_num_batched_tokens=8, speculative_config=NO_DRAFTS
    ) as llm:

        def collective_seconds() -> float:
            return sum(rank["collective_seconds"] for rank in llm.graph_report()["ranks"][:1])

        seconds, before = [], collective_seconds()
        for _ in range(ROUNDS):
            began = time.perf_counter()
            llm.generate("Once upon a time", PARAMS)
            seconds.append(time.perf_counter() - began)
        speed, share = PARAMS.max_tokens / statistics.median(seconds), (collective_seconds() - before) / sum(seconds)
        gathers = llm.graph_report()["runners"]["target"]["breaks"].get("all-gather", 0)
        return f"| {size} | {speed:.2f} | {', '.join(map(str, resident_mib()))} | {gathers} | {share:.1%} |"


def main() -> None:
    model = model_argument(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    os.environ["SUREFOOT_THREADS"] = "1"
    print("| Ranks | Tokens/s | MiB of each | All-gathers a step | Time in them |\n|---|---|---|---|---|", flush=True)
    for size in (1, 2):  # A process each, so that one's memory is not counted for the next.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, model, size).result(), flush=True)


if __name__ == "__main__":
    main()

"""One request in each graph mode and at each depth: tokens a second, idle time of the device, and capture time."""

import statistics
import time

from command_line import model_argument

from surefoot import LLM, SamplingParams
from surefoot.config.speculative import NO_DRAFTS

MODES = ("NONE", "PIECEWISE", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE", "FULL")
PARAMS = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
ROUNDS = 5


def measure(llm: LLM) -> tuple[float, float]:
    busy, began = llm.graph_report()["device_busy_seconds"], time.perf_counter()
    llm.generate("Once upon a time", PARAMS)
    seconds = time.perf_counter() - began
    return PARAMS.max_tokens / seconds, 1 - (llm.graph_report()["device_busy_seconds"] - busy) / seconds


def main() -> None:
    model = model_argument(__doc__)
    engines = {
        (mode, depth): LLM(
            model,
            compilation_config={"cudagraph_mode": mode},
            async_scheduling=depth == 2,
            speculative_config=NO_DRAFTS,
        )
        for mode in MODES
        for depth in (1, 2)
    }
    # The settings take turns, so that a slow spell of the machine falls on all alike.
    rounds = [[measure(llm) for llm in engines.values()] for _ in range(ROUNDS)]
    print("| Mode | Depth | Tokens/s | Device idle | Graphs | Capture and check |\n|---|---|---|---|---|---|")
    for ((mode, depth), llm), runs in zip(engines.items(), zip(*rounds, strict=True), strict=True):
        speed, idle = map(statistics.median, zip(*runs, strict=True))
        target = llm.graph_report()["runners"]["target"]
        print(
            f"| {mode} | {depth} | {speed:.1f} | {idle:.1%} | {target['graphs']} | {target['capture_seconds']:.2f} s |"
        )


if __name__ == "__main__":
    main()

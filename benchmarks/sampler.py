"""The sampler's time for one request at a vocabulary of 262,144, in microseconds, as a mean over many draws."""

import time

import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.request_table import RequestRows, RowContents, RowOptions
from surefoot.ops.sampler import Samples

VOCAB_SIZE, DRAWS, ROUNDS, ALTERNATIVES = 262_144, 100, 3, 20
SPREADS = {"equal": 0.0, "flat": 0.5, "peaked": 4.0}  # The standard deviation of the logits.
SETTINGS = {
    "greedy": {},
    "greedy, logprobs=20": {"num_logprobs": ALTERNATIVES},
    "temperature": {"temperature": 0.8},
    "top_p=0.9": {"temperature": 0.8, "top_p": 0.9},
    "top_p=0.1": {"temperature": 0.8, "top_p": 0.1},
    "top_p=0.9, top_k=64": {"temperature": 0.8, "top_p": 0.9, "top_k": 64},
    "top_p=0.9, penalty": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    "top_p=0.9, logprobs=20": {"temperature": 0.8, "top_p": 0.9, "num_logprobs": ALTERNATIVES},
}


def microseconds(backend: CpuBackend, logits: torch.Tensor, settings: dict[str, float]) -> float:
    rows = RequestRows(backend, 1, 2 * DRAWS, 1, VOCAB_SIZE, 0)
    options = RowOptions(prompt_len=1, max_len=2 * DRAWS, **settings)
    rows.write(0, RowContents.of(torch.randint(VOCAB_SIZE, (DRAWS,)).tolist(), options))
    numbers, logprobs = torch.arange(DRAWS + 1, dtype=torch.int32), torch.zeros(1, 1 + ALTERNATIVES)
    samples = Samples(torch.zeros(1, dtype=torch.int32), logprobs, logprobs.int())
    backend.begin_capture()
    for position in numbers[1:].split(1):
        backend.ops.sample(logits, rows.table, numbers[:1], position, samples, numbers[1:2])
    graph, seconds = backend.end_capture(), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        backend.replay(graph)
        backend.synchronize()
        seconds.append(time.perf_counter() - began)
    return 1e6 * min(seconds) / DRAWS


def main() -> None:
    torch.set_num_threads(1)
    backend, logits = CpuBackend(), torch.randn(1, VOCAB_SIZE)
    print(f"{backend.description:24}", *(f"{name:>8}" for name in SPREADS))
    for name, settings in SETTINGS.items():
        print(
            f"{name:24}", *(f"{microseconds(backend, spread * logits, settings):8.0f}" for spread in SPREADS.values())
        )


if __name__ == "__main__":
    main()

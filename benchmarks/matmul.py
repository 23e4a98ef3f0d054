"""The matmuls of a decoder alone, by format and number of rows: what the rest of a step is measured against.

usage: python benchmarks/matmul.py [--model 135M|1.7B] [--formats bfloat16 fp8 ...] [--rows 1 2 ...]
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import closing

import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.checkpoint.dummy import random_scaled
from surefoot.quantization.block_scaled import FP8, MXFP4, ScaledFormat
from surefoot.quantization.integer import INTEGERS
from surefoot.quantization.weight import FLOATS

# Hidden size, the widths of q + k + v and of the MLP, and enough layers not to fit in a cache.
MODELS = {"135M": (576, 960, 1536, 45), "1.7B": (2048, 6144, 8192, 3)}
FORMATS = {format.name: format for format in FLOATS.values()} | INTEGERS
FORMATS |= {"fp8": FP8[128].for_model(torch.bfloat16), "mxfp4": MXFP4.for_model(torch.bfloat16)}
_SECONDS_EACH = 0.25


def measure(backend: CpuBackend, model: str, weight_format: str, row_counts: list[int]) -> Iterator[str]:
    hidden, qkv, width, layers = MODELS[model]
    format = FORMATS[weight_format]
    shapes = [(qkv, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)]
    matrices = [
        random_scaled(*shape, format, torch.default_generator)
        if isinstance(format, ScaledFormat)
        else torch.rand(shape).sub_(0.5)
        for shape in shapes
    ]
    weights = [backend.pack(matrix, format) for matrix in matrices * layers]
    inputs = {columns: torch.randn(max(row_counts), columns) for _, columns in shapes}
    outputs = {columns: torch.zeros(max(row_counts), columns) for columns, _ in shapes}
    live = torch.zeros(1, dtype=torch.int32)
    backend.begin_capture()
    for weight in weights:
        backend.ops.linear(inputs[weight.inputs], weight, None, outputs[weight.outputs], live)
    graph = backend.end_capture()
    gigabytes = sum(weight.data.nbytes for weight in weights) / 1e9
    row_gigaflops = sum(2 * weight.outputs * weight.inputs for weight in weights) / 1e9

    for rows in row_counts:
        live[0] = rows
        times: list[float] = []
        while len(times) < 3 or sum(times) < _SECONDS_EACH:
            began = time.perf_counter()
            backend.replay(graph)
            backend.synchronize()
            times.append(time.perf_counter() - began)
        seconds = statistics.median(times)
        rates = f"{gigabytes / seconds:.1f} | {rows * row_gigaflops / seconds:.0f}"
        yield f"| {weight_format} | {rows} | {seconds * 1e3:.1f} | {rates} |"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bfloat16", *INTEGERS, "fp8", "mxfp4"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 6, 8, 16, 32, 512])
    arguments = parser.parse_args()
    if min(arguments.rows) < 1:
        parser.error("Each of --rows must be 1 or more.")
    with closing(CpuBackend()) as backend:
        print(f"{backend.description}\n| Format | Rows | ms | GB/s | GFLOPS |\n|---|---|---|---|---|")
        for weight_format in arguments.formats:
            for line in measure(backend, arguments.model, weight_format, arguments.rows):
                print(line, flush=True)


if __name__ == "__main__":
    main()

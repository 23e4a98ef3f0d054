"""The matmuls of a decoder alone, by number of rows: what the rest of a step is measured against.

usage: python benchmarks/matmul.py [135M|1.7B] [ROWS ...]
"""

import statistics
import sys
import time

import torch

from surefoot.backends.cpu.backend import CpuBackend

# Hidden size, the widths of q + k + v and of the MLP, and enough layers not to fit in a cache.
MODELS = {"135M": (576, 960, 1536, 30), "1.7B": (2048, 6144, 8192, 4)}


def main() -> None:
    hidden, qkv, width, layers = MODELS[sys.argv[1] if sys.argv[1:] else "135M"]
    row_counts = [int(rows) for rows in sys.argv[2:]] or [1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 128, 512]
    shapes = [(qkv, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)]
    backend = CpuBackend()
    matrices = [torch.randn(shape) for shape in shapes]
    inputs = [torch.randn(max(row_counts), columns) for _, columns in shapes]
    outputs = [torch.zeros(max(row_counts), columns) for columns, _ in shapes]
    live = torch.zeros(1, dtype=torch.int32)
    packed = [[backend.pack(matrix, torch.bfloat16) for matrix in matrices] for _ in range(layers)]
    backend.begin_capture()
    for layer in packed:
        for weight, rows, out in zip(layer, inputs, outputs, strict=True):
            backend.ops.linear(rows, weight, None, out, live)
    graph = backend.end_capture()
    weights = layers * sum(matrix.numel() for matrix in matrices)

    print(f"{backend.description}\n| rows | ms | GB/s | GFLOPS |\n|---|---|---|---|")
    for rows in row_counts:
        live[0] = rows
        times = []
        while len(times) < 3 or sum(times) < 0.5:
            began = time.perf_counter()
            backend.replay(graph)
            backend.synchronize()
            times.append(time.perf_counter() - began)
        seconds = statistics.median(times)
        gigabytes = 2 * weights / seconds / 1e9
        print(f"| {rows} | {seconds * 1e3:.1f} | {gigabytes:.1f} | {gigabytes * rows:.0f} |")


if __name__ == "__main__":
    main()

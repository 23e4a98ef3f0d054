"""A decode step at a long context, against the machine's read bandwidth. The KV cache is filled with noise, not by a
prefill, and the step is the matmuls and the attention of some layers.

usage: python benchmarks/attention.py [--model 135M|1.7B] [--context N] [--requests N] [--kv-cache-dtype DTYPE ...]
"""

import argparse
import statistics
import time
from contextlib import closing
from dataclasses import fields

import limits
import torch
from matmul import MODELS

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.interface import Graph
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import CAUSAL, FP8_CODES, KVCacheSpec
from surefoot.quantization.weight import FLOATS

DTYPES = {"bfloat16": torch.bfloat16, "fp8": FP8_CODES}
_HEAD_DIM = 64
_BLOCK_SIZE = 16
_REPLAYS = 15


def decode_batch(requests: int, context: int, block_table: torch.Tensor) -> InputBatch:
    numbers, last = torch.arange(requests + 1, dtype=torch.int32), context - 1
    given = {
        "request_rows": numbers[:-1],
        "query_starts": numbers,
        "positions": torch.full((requests,), last, dtype=torch.int32),
        "slots": block_table[:, last // _BLOCK_SIZE] * _BLOCK_SIZE + last % _BLOCK_SIZE,
        "live_tokens": numbers[-1:],
    }
    return InputBatch(**{field.name: given.get(field.name, numbers) for field in fields(InputBatch)})


def seconds(backend: CpuBackend, graph: Graph) -> float:
    began = time.perf_counter()
    backend.replay(graph)
    backend.synchronize()
    return time.perf_counter() - began


def measure(backend: CpuBackend, model: str, context: int, requests: int, dtype: torch.dtype) -> dict[str, tuple]:
    """The bytes and the seconds of the step, and of its attention alone."""
    hidden, qkv, width, layers = MODELS[model]
    spec, blocks = KVCacheSpec((qkv - hidden) // 2 // _HEAD_DIM, _HEAD_DIM), requests * -(-context // _BLOCK_SIZE)
    matrices = [
        torch.randn(shape) / 50 for shape in ((qkv, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width))
    ]
    weights = [[backend.pack(matrix, FLOATS[torch.bfloat16]) for matrix in matrices] for _ in range(layers)]
    caches = [backend.kv_cache(spec, blocks, _BLOCK_SIZE, dtype) for _ in range(layers)]
    first_block = torch.zeros(_BLOCK_SIZE, dtype=torch.int64), torch.arange(_BLOCK_SIZE)
    for cache in caches:
        cache.write(first_block, *torch.randn(2, _BLOCK_SIZE, spec.heads, _HEAD_DIM))
        for part in (cache.keys, cache.values, cache.scales):
            if part is not None:
                part[1:] = part[0].clone()
    block_table = torch.arange(blocks, dtype=torch.int32).view(requests, -1)
    step = decode_batch(requests, context, block_table)
    inputs = {columns: torch.randn(requests, columns) for columns in (hidden, width)}
    outputs = {len(matrix): torch.randn(requests, len(matrix)) for matrix in matrices}

    def capture(matmuls: bool) -> Graph:
        backend.begin_capture()
        for own, cache in zip(weights, caches, strict=True):
            for weight in own * matmuls:
                backend.ops.linear(inputs[weight.inputs], weight, None, outputs[weight.outputs], step.live_tokens)
            backend.ops.rope_cache(outputs[qkv], None, cache, step)
            queries = outputs[qkv][:, :hidden]
            backend.ops.paged_attention(queries, cache, step, block_table, _HEAD_DIM**-0.5, CAUSAL, outputs[hidden])
        return backend.end_capture()

    cache_bytes = layers * requests * context * spec.entry_bytes(dtype)
    weight_bytes = sum(weight.data.nbytes for own in weights for weight in own)
    parts = {"Step": (weight_bytes + cache_bytes, capture(True)), "Attention alone": (cache_bytes, capture(False))}
    return {
        name: (size, statistics.median(seconds(backend, graph) for _ in range(_REPLAYS)))
        for name, (size, graph) in parts.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--kv-cache-dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    arguments = parser.parse_args()
    if min(arguments.context, arguments.requests) < 1:
        parser.error("--context and --requests must be 1 or more.")
    limit = limits.measure().read_gb_per_s
    with closing(CpuBackend()) as backend:
        print(f"{backend.description}, reading at most {limit:.1f} GB/s")
        print("| KV cache | Part | ms | GB/s | Of the limit |\n|---|---|---|---|---|")
        for dtype in arguments.kv_cache_dtype:
            parts = measure(backend, arguments.model, arguments.context, arguments.requests, DTYPES[dtype])
            for name, (size, taken) in parts.items():
                rate = size / taken / 1e9
                print(f"| {dtype} | {name} | {taken * 1e3:.2f} | {rate:.1f} | {rate / limit:.0%} |")


if __name__ == "__main__":
    main()

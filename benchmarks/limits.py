"""This machine's read bandwidth and peak arithmetic, on the threads that the engine would use.

usage: python benchmarks/limits.py

Other benchmarks call `measure()`. It builds limits.cpp with $CXX, and takes a few seconds on an idle machine.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from surefoot.host.machine import thread_count

BUFFER_BYTES = 1 << 30  # Well above a last-level cache.
LEAST_CORE_SHARE = 0.85


@dataclass(frozen=True)
class Limits:
    """A multiply-add counts as two operations. None means that the processor has no such dot product."""

    threads: int
    read_gb_per_s: float
    float32_gflops: float
    bf16_gflops: float | None = None
    int8_gops: float | None = None


def measure(threads: int | None = None, buffer_bytes: int = BUFFER_BYTES) -> Limits:
    """A model that partly fits in the cache is read faster: give its size as `buffer_bytes` for its own limit."""
    threads = threads or thread_count()
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".cpp"), "-o", program], check=True)
        before = os.times()
        figures = json.loads(subprocess.check_output([program, str(threads), str(buffer_bytes)]))
        after = os.times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    if (share := used / (after.elapsed - before.elapsed) / threads) < LEAST_CORE_SHARE:
        print(f"The measurement got only {share:.0%} of its cores, so the limits may be too low.", file=sys.stderr)
    return Limits(threads, **figures)


def main() -> None:
    limits = measure()
    print(f"| Limit, threads: {limits.threads} | Measured |\n|---|---|")
    for name, value, unit in (
        ("Reading memory", limits.read_gb_per_s, "GB/s"),
        ("float32 multiply-adds", limits.float32_gflops, "GFLOPS"),
        ("bfloat16 dot products", limits.bf16_gflops, "GFLOPS"),
        ("int8 dot products", limits.int8_gops, "GOPS"),
    ):
        print(f"| {name} | {'not present' if value is None else f'{value:,.1f} {unit}'} |")


if __name__ == "__main__":
    main()

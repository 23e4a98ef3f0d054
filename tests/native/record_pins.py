"""Records every call that the pinned cases and the known-answer check make of the kernels, for kernel_check.

A build that gives each call its recorded result gives the pinned answers, if its host hands it the same operands.

usage: PYTHONPATH=tests python tests/native/record_pins.py RECORDING
"""

import json
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from native.record import Recorder
from pins.pinned_requests import answers
from pins.test_bits import CASES, QUICK, pinned, run_of

from surefoot.backends.cpu import _native
from surefoot.backends.cpu.backend import CpuBackend, _NativeOps
from surefoot.engine import known_answer
from surefoot.ops import OP_NAMES

# Each op is then called as it runs, and its operands are small.
FLAGS = QUICK | {"async_scheduling": False}


def recording_backend(recorder):
    def recorded(backend, op):
        def call(*operands):
            if not backend._stream.on_own_thread():
                backend.synchronize()
            recorder.record(op, operands)
            return getattr(_native.supported_kernel_sets()[0], op)(*operands)

        return call

    def open_backend(*_, **__):
        backend = CpuBackend(threads=1)
        backend._arena = SimpleNamespace(zeros=lambda shape, dtype: torch.zeros(shape, dtype=dtype))
        kernels = {op: recorded(backend, op) for op in (*OP_NAMES, "pack")}
        backend._kernels = SimpleNamespace(name=backend._kernels.name, **kernels)
        backend.ops = _NativeOps(backend._kernels, backend._issue)
        return backend

    return open_backend


def main(path):
    with Path(path).open("wb") as file, closing(Recorder(file)) as recorder:
        with closing(recording_backend(recorder)()) as backend:
            assert known_answer.kernel_results(backend).items() <= json.loads(known_answer.STORED.read_text()).items()
        for case in CASES:
            run = run_of(case)
            blocks = run.get("prompt_tokens", 50) // 16 + 12
            with patch("surefoot.engine.startup.open_backend", recording_backend(recorder)):
                found = answers(**run, **FLAGS, num_gpu_blocks_override=blocks)
            assert found == pinned(case), case


if __name__ == "__main__":
    main(*sys.argv[1:])

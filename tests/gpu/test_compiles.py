"""Every kernel compiles for three GPUs, within their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot.backends import cuda

SHARED_KIB = {"sm_80": 163, "sm_90": 227, "gfx942": 64}


def launched_kernels():
    launchers = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*_ops.py"))
    return set(re.findall(r"self\._launch(?:_on_rows)?\(\s*(?:\w+\.)?(\w+),", launchers))


@pytest.fixture(scope="module")
def shared_memory():
    # The interpreter is chosen at import, so this needs a process of its own.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "gpu.compile_ahead", ",".join(SHARED_KIB)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"After {len(done.stdout.splitlines())} of {command[-1]}:\n{done.stderr[-3000:]}"
    return dict(zip(SHARED_KIB, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.triton
@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_kernel_compiles(shared_memory, target):
    shared = shared_memory[target]
    assert set(shared) == launched_kernels() and len(shared) > 20
    assert max(shared.values()) <= SHARED_KIB[target] * 1024

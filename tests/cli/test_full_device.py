import os
import subprocess
from pathlib import Path

import pytest

from support.serving import PATIENCE_SECONDS, command

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")

LIGHT = ["--max-num-seqs=1", "--enforce-eager"]
BENCH = ["--raw", "--num-prompts=1", "--output-len=1", "--workload=prefill", "--input-len=1", *LIGHT]


def errors(output, *arguments):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        command(*arguments), stdout=output, stderr=subprocess.PIPE, text=True, env=buffered, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 1
    return [line for line in done.stderr.splitlines() if " INFO " not in line]


# Printed and flushed in mid-reply, printed by rich, and still in Python's buffer when the command returns.
@pytest.mark.parametrize("arguments", [["generate", "Hello", *LIGHT], ["bench", *BENCH], ["bench", "--json", *BENCH]])
def test_a_full_standard_output_gives_one_line(cli_model, arguments):
    with Path("/dev/full").open("w") as full:
        found = errors(full, arguments[0], cli_model, *arguments[1:])
    assert found == ["error: Cannot write the output: No space left on device. Make room for it."]


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_a_pipe_that_is_closed_before_the_last_flush_ends_quietly(flag):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert errors(pipe, flag) == []

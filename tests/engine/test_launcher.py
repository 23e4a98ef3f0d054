"""Ranks as processes: what they listen on, and how they end."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from support.engines import params, reference
from support.forking import forked
from support.serving import serving, started, wait_until
from surefoot import LLM, ConfigError
from surefoot.distributed.rendezvous import SECRET_VARIABLE

pytestmark = pytest.mark.cpu_backend

TWO = ("-tp", 2, "--enforce-eager")
LISTENING = "0A"


@pytest.fixture
def port(monkeypatch):
    """For node 0. Both nodes inherit the secret."""
    monkeypatch.setenv(SECRET_VARIABLE, "what the nodes share")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def children(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for each in lists for pid in each.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def listening_ports(pid):
    sockets = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {
        int(row[1].partition(":")[2], 16) for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in sockets
    }


def test_when_a_rank_dies_mid_reply_the_client_is_told_and_all_exit(tiny):
    with serving(tiny, *TWO, fresh=True) as server:
        (rank,) = children(server.process)
        assert listening_ports(rank) == set() and listening_ports(server.process.pid) == {server.http.base_url.port}
        body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            os.kill(rank, signal.SIGKILL)
            last = [line for line in response.iter_lines() if "{" in line][-1]
        assert "a rank has died" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert server.process.wait(30) != 0


def test_when_rank_0_is_killed_the_others_exit(tiny):
    with serving(tiny, *TWO, fresh=True) as server:
        (rank,) = children(server.process)
        server.process.kill()
        wait_until(lambda: not is_running(rank))


def test_two_nodes_serve_and_an_idle_server_notices_the_loss_of_one(tiny, port):
    nodes = (*TWO, "--nnodes", 2, "--master-port", port)
    with (
        started("serve", tiny, *nodes, "--node-rank", 1, stderr=subprocess.DEVNULL) as other,
        serving(tiny, *nodes, fresh=True) as server,
    ):
        assert children(server.process) == []
        assert listening_ports(*children(other)) == set()
        assert listening_ports(server.process.pid) == {server.http.base_url.port}
        answer = server.ask(prompt="A prompt", temperature=0, max_tokens=14, ignore_eos=True, return_token_ids=True)
        assert answer["choices"][0]["token_ids"] == reference(tiny, [("A prompt", params())])[0].token_ids
        os.kill(*children(other), signal.SIGKILL)
        assert other.wait(30) != 0 and server.process.wait(30) != 0
        assert "a rank has died" in server.log


def test_nodes_with_other_queries_and_the_same_norms_are_refused(tiny, tmp_path, port):
    model, flags = shutil.copytree(tiny, tmp_path / "other"), (*TWO, "--nnodes", 2, "--master-port", port)
    tensors = load_file(path := model / "model.safetensors")
    save_file({name: -tensor if "q_proj" in name else tensor for name, tensor in tensors.items()}, path)
    with started("serve", model, *flags, "--node-rank", 1, stderr=subprocess.PIPE, text=True) as other:
        with pytest.raises(ConfigError, match=r"different weights .*q_proj"):
            LLM(tiny, tensor_parallel_size=2, enforce_eager=True, nnodes=2, master_port=port)
        assert other.wait(30) == 1
        (line,) = other.stderr.read().splitlines()
        assert "different weights" in line


# Rank 0 pauses before the named function, where the test can see it, until a rank has ended.
PAUSE = """
import os, surefoot.engine.{0} as module
def pause(*arguments, real=module.{1}):
    os.write(2, b"paused\\n")
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    return real(*arguments)
module.{1} = pause
"""
MOMENTS = {
    "before joining": PAUSE.format("launcher", "RankGroup.__init__"),
    "before capture": PAUSE.format("startup", "_model_runner"),
}


@pytest.mark.parametrize(
    ("moment", "rank", "number", "status", "cause"),
    [
        ("before joining", 0, signal.SIGINT, 130, "SIGINT"),
        ("before joining", 1, signal.SIGINT, 1, "rank 1 was ended by signal 2"),
        ("before joining", 1, signal.SIGKILL, 1, "rank 1 was ended by signal 9"),
        ("before capture", 0, signal.SIGTERM, 0, "SIGTERM"),
        ("before capture", 1, signal.SIGKILL, 1, "rank 1 was ended by signal 9"),
    ],
)
def test_a_signal_during_the_start_gives_one_line_and_leaves_no_process(
    tiny, tmp_path, moment, rank, number, status, cause
):
    (log := tmp_path / "log").touch()
    with forked("serve", tiny, "-tp", 2, "--port", 0, prelude=MOMENTS[moment], log_file=log) as process:
        wait_until(lambda: "paused" in log.read_text())
        ranks = [process.pid, *children(process)]
        os.kill(ranks[rank], number)
        wait_until(lambda: process.poll() is not None and not is_running(ranks[1]))
        (line,) = log.read_text().partition("paused\n")[2].splitlines()
        assert cause in line and process.poll() == status


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_parallel_size": 5}, "only 4 heads"),
        ({"tensor_parallel_size": 3, "nnodes": 2}, "a multiple of nnodes"),
        ({"node_rank": 1}, "node_rank must be"),
    ],
)
def test_ranks_that_do_not_fit(tiny, flags, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **flags)


def test_a_worker_watches_its_parent_before_it_loads_torch():
    program = "import sys, surefoot.engine.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0

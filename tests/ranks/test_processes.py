"""Ranks as processes: what they listen on, and how they end."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support.engines import params, reference
from support.serving import serving, started, wait_until
from support.tiny import write_tiny_llama
from surefoot import LLM, ConfigError
from surefoot.backends.links import SECRET_VARIABLE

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


def test_nodes_with_different_weights_are_refused(tmp_path, port):
    model, flags = write_tiny_llama(tmp_path / "other", seed=1), (*TWO, "--nnodes", 2, "--master-port", port)
    with started("serve", model, *flags, "--node-rank", 1, stderr=subprocess.DEVNULL) as other:
        with pytest.raises(ConfigError, match="different weights"):
            LLM(
                write_tiny_llama(tmp_path / "own"),
                tensor_parallel_size=2,
                enforce_eager=True,
                nnodes=2,
                master_port=port,
            )
        assert other.wait(30) != 0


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

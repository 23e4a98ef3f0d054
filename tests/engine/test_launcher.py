"""Ranks as processes: what they listen on, and how they end."""

import os
import re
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
from support.serving import children, events, is_running, serving, started, wait_until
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


def listening_ports(pid):
    sockets = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {
        int(row[1].partition(":")[2], 16) for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in sockets
    }


def test_when_a_rank_dies_mid_reply_both_start_again_and_nothing_outlives_the_server(tiny):
    with serving(tiny, *TWO, fresh=True) as server:
        (rank,) = children(*server.cores())
        assert listening_ports(rank) == listening_ports(*server.cores()) == set()
        assert listening_ports(server.process.pid) == {server.http.base_url.port}
        body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "seed": 1}
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            first = next(lines := response.iter_lines())
            os.kill(rank, signal.SIGKILL)
            text = "".join(chunk["choices"][0]["text"] for chunk in events([first, *lines]))
        assert text == server.ask(**body)["choices"][0]["text"]
        assert "a rank has died" in server.log and server.metric("surefoot:moved_requests_total") == 1

        left = [*server.cores(), *children(*server.cores())]
        for pid in left:
            os.kill(pid, signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, left)))


def test_two_nodes_serve_and_an_idle_server_notices_the_loss_of_one(tiny, port):
    nodes = (*TWO, "--nnodes", 2, "--master-port", port)
    with (
        started("serve", tiny, *nodes, "--node-rank", 1, stderr=subprocess.DEVNULL) as other,
        serving(tiny, *nodes, fresh=True) as server,
    ):
        assert children(*server.cores()) == []
        assert listening_ports(*children(other.pid)) == set()
        assert listening_ports(server.process.pid) == {server.http.base_url.port}
        answer = server.ask(prompt="A prompt", temperature=0, max_tokens=14, ignore_eos=True, return_token_ids=True)
        assert answer["choices"][0]["token_ids"] == reference(tiny, [("A prompt", params())])[0].token_ids
        os.kill(*children(other.pid), signal.SIGKILL)
        assert other.wait(30) != 0 and server.process.wait(30) != 0
        assert "a rank has died" in server.log


def test_a_server_that_is_stopped_is_no_failure_on_the_other_node(tiny, port):
    nodes = (*TWO, "--nnodes", 2, "--master-port", port)
    with (
        started("serve", tiny, *nodes, "--node-rank", 1, stderr=subprocess.PIPE, text=True) as other,
        serving(tiny, *nodes) as server,
    ):
        server.process.terminate()
        assert "error" not in other.communicate(timeout=30)[1]
        assert other.returncode == server.process.wait(30) == 0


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
    os.write(2, b"paused %d\\n" % os.getpid())
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    return real(*arguments)
module.{1} = pause
"""
MOMENTS = {
    "before joining": PAUSE.format("launcher", "RankGroup.__init__"),
    "before capture": PAUSE.format("startup", "_model_runner"),
}


@pytest.mark.parametrize(
    ("moment", "whom", "number", "status", "cause"),
    [
        ("before joining", "server", signal.SIGINT, 130, "SIGINT"),
        ("before joining", "rank 1", signal.SIGINT, 1, "rank 1 was ended by signal 2"),
        ("before joining", "rank 0", signal.SIGKILL, 1, "Engine 0 did not start. It was ended by signal 9"),
        ("before capture", "server", signal.SIGTERM, 0, "SIGTERM"),
        ("before capture", "rank 1", signal.SIGKILL, 1, "rank 1 was ended by signal 9"),
    ],
)
def test_a_signal_during_the_start_gives_one_line_and_leaves_no_process(
    tiny, tmp_path, moment, whom, number, status, cause
):
    (log := tmp_path / "log").touch()
    flags = ("-tp", 2, "--port", 0, "--log-level", "warning")
    with forked("serve", tiny, *flags, core_prelude=MOMENTS[moment], log_file=log) as process:
        core = int(wait_until(lambda: re.search(r"paused (\d+)\n", log.read_text()))[1])
        pids = {"server": process.pid, "rank 0": core, "rank 1": children(core)[0]}
        os.kill(pids[whom], number)
        wait_until(lambda: process.poll() is not None and not any(map(is_running, pids.values())))
        _, line = log.read_text().splitlines()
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


@pytest.mark.parametrize("module", ["worker", "core_process"])
def test_a_process_watches_its_parent_before_it_loads_torch(module):
    program = f"import sys, surefoot.engine.{module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0

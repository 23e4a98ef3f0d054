import socket

import pytest

from support.serving import run_surefoot
from support.tiny import write_tiny_llama


def only_line(done):
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def test_an_unknown_model(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "nobody/nothing" in only_line(run_surefoot("generate", "nobody/nothing", "Hello"))


def test_an_unknown_architecture(tmp_path):
    model = write_tiny_llama(tmp_path, architectures=["OtherForCausalLM"], model_type="other")
    assert "OtherForCausalLM" in only_line(run_surefoot("chat", model))


def test_a_cut_off_tensor_file(tmp_path):
    weights = write_tiny_llama(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in only_line(run_surefoot("serve", tmp_path, "--port", 0))


def test_a_port_in_use_is_found_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} of 127.0.0.1 is in use" in only_line(run_surefoot("serve", tmp_path, "--port", port))


@pytest.mark.parametrize("host", ["a..b", "x" * 70])
def test_a_malformed_host(tmp_path, host):
    assert "Check --host" in only_line(run_surefoot("serve", tmp_path, "--host", host))

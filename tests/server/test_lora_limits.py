"""The limits of the routes that load and unload LoRA adapters, each at its value and just past it."""

import json

import pytest

from support.adapters import write_adapter
from support.serving import serving
from surefoot.server.lora import MOST_LORAS

ROOM_FOR_TWO = """
import os, surefoot.server.lora
os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
surefoot.server.lora.MOST_LORAS = 2
"""
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return str(write_adapter(tmp_path_factory.mktemp("adapter"), tiny))


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--enable-lora", "--enforce-eager", "--max-num-seqs", 1, prelude=ROOM_FOR_TWO) as server:
        yield server


def test_the_number_of_adapters(server, folder):
    def load(name, **fields):
        return server.http.post(LOAD, json={"lora_name": name, "lora_path": folder, **fields})

    def unload(name):
        return server.http.post(UNLOAD, json={"lora_name": name})

    assert MOST_LORAS == 1024
    assert load("one").status_code == load("two").status_code == 200
    refusal = load("three")
    assert refusal.status_code == 400 and "2 adapters are loaded, which is the limit" in refusal.text
    assert load("two", load_inplace=True).status_code == 200
    assert [step.status_code for step in (unload("one"), load("three"), unload("two"), unload("three"))] == [200] * 4


def test_the_size_of_a_body(server, folder):
    for route, fields in ((LOAD, {"lora_name": "one", "lora_path": folder}), (UNLOAD, {"lora_name": "one"})):
        body, headers = json.dumps(fields).ljust(1 << 20), {"content-type": "application/json"}
        refusal = server.http.post(route, content=body + " ", headers=headers)
        assert refusal.status_code == 413 and "limit of 1 MiB" in refusal.text
        assert server.http.post(route, content=body, headers=headers).status_code == 200

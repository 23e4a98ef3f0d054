"""Audio is large, so none may be held or decoded for longer than somebody needs it."""

import gc
import os
import signal

import pytest

from support.audio import as_file, saying, sound
from support.families import tiny_family
from support.families.voxtral import VOXTRAL
from support.serving import connect_and_send, serving, wait_until
from surefoot.multimodal.audio.decoding import decode

FILE = as_file(sound(1, rate=192000), 192000)
# Cycles are never collected. SIGUSR1 logs the files and features that are held, and SIGUSR2 stops or resumes decoding.
WATCHED = f"""
import gc, logging, signal, threading, tracemalloc
from surefoot.multimodal.audio import processor
log, going = logging.getLogger("surefoot"), threading.Event()
decode, window = processor.decode, processor.MultiModalFeature
def held(*_):
    files = sum(trace.size >= {len(FILE)} for trace in tracemalloc.take_snapshot().traces)
    log.info("held: %d files, %d windows", files, window.count)
def slowly(*arguments):
    gc.disable(), tracemalloc.is_tracing() or tracemalloc.start(), log.info("decoding"), going.wait()
    return decode(*arguments)
def counted(step, then):
    return lambda *given, **named: setattr(window, "count", window.count + step) or then(*given, **named)
window.count, window.__init__, window.__del__ = 0, counted(1, window.__init__), counted(-1, id)
processor.decode = slowly
going.set()
signal.signal(signal.SIGUSR1, held)
signal.signal(signal.SIGUSR2, lambda *_: (going.clear() if going.is_set() else going.set(), log.info("switched")))
"""


@pytest.fixture(scope="module")
def server():
    with serving(tiny_family(VOXTRAL), "--enforce-eager", "--max-num-seqs", 1, prelude=WATCHED) as server:
        server.ask(messages=saying(FILE), max_tokens=1)
        yield server


def tell(server, number, answer):
    before = server.log.count(answer)
    os.kill(server.process.pid, number)
    wait_until(lambda: server.log.count(answer) > before)
    return server.log.rpartition(answer)[2].partition("\n")[0]


def test_a_file_goes_once_it_is_decoded_and_its_features_with_their_request(server):
    for _ in range(3):
        form = {"data": {"max_completion_tokens": 1}, "files": {"file": FILE}}
        assert server.http.post("/v1/audio/transcriptions", **form).status_code == 200
    with connect_and_send(server, {"messages": saying(FILE), "stream": True, "ignore_eos": True, "n": 128}) as client:
        client.recv(1)
        wait_until(lambda: tell(server, signal.SIGUSR1, "held: ") == "0 files, 2 windows")
    wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))
    server.ask(prompt="a", max_tokens=1)
    wait_until(lambda: tell(server, signal.SIGUSR1, "held: ") == "0 files, 0 windows")


def test_nothing_is_decoded_for_a_client_that_has_left(server):
    body, before = {"messages": saying(sound(0.01)), "max_tokens": 1}, server.log.count("decoding")
    tell(server, signal.SIGUSR2, "switched")
    with connect_and_send(server, body), connect_and_send(server, body):  # One for each thread of the lane.
        wait_until(lambda: server.log.count("decoding") == before + 2)
        for _ in range(3):
            with connect_and_send(server, body):
                server.ask(prompt="a", max_tokens=1)
        server.ask(prompt="a", max_tokens=1)
        tell(server, signal.SIGUSR2, "switched")
        server.ask(**body)
    assert server.log.count("decoding") == before + 3


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_decoding_stops_when_its_client_leaves(server, route):
    body, before = {"messages": saying(*[sound(0.01)] * 4)}, server.log.count("decoding")
    tell(server, signal.SIGUSR2, "switched")
    with connect_and_send(server, body, route=route), connect_and_send(server, body, route=route):
        wait_until(lambda: server.log.count("decoding") == before + 2)
    server.ask(prompt="a", max_tokens=1)
    tell(server, signal.SIGUSR2, "switched")
    server.ask(messages=saying(sound(0.01)), max_tokens=1)
    assert server.log.count("decoding") == before + 3


def test_decoding_leaves_no_cycles():
    def work():
        decode(FILE, 16000, 16000)

    work()
    gc.collect()
    work()
    assert gc.collect() == 0

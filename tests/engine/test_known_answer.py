"""The check at start-up. Its stored results may change only with the pins. To write them anew:

PYTHONPATH=tests python tests/engine/test_known_answer.py
"""

import json
from contextlib import closing

import pytest

from support.engines import engine_for
from support.rounding import rounding_wrongly, spoil_kernels
from surefoot.backends.devices import open_backend
from surefoot.engine import known_answer

pytestmark = pytest.mark.cpu_backend


def results():
    with closing(open_backend("cpu", threads=1)) as backend:
        return known_answer.host_results() | known_answer.kernel_results(backend)


def fingerprint(model):
    with engine_for(model, enforce_eager=True, max_num_seqs=2) as engine:
        return engine.info.fingerprint


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == known_answer.__name__]


def test_every_instruction_set_gives_the_stored_results(monkeypatch):
    from surefoot.backends.cpu.backend import supported_isas

    for isa in supported_isas():
        monkeypatch.setenv("SUREFOOT_ISA", isa)
        assert results() == json.loads(known_answer.STORED.read_text()), isa


def test_kernels_that_round_wrongly_are_named_once_and_the_remedy_works(tiny, monkeypatch, caplog):
    from surefoot.backends.cpu.backend import supported_isas

    sound, fastest = fingerprint(tiny), supported_isas()[0]
    monkeypatch.delenv("SUREFOOT_ISA", raising=False)
    spoil_kernels(monkeypatch, fastest)
    assert fingerprint(tiny) == fingerprint(tiny) != sound
    [warning] = warnings(caplog)
    assert f"({fastest}, " in warning and "Set SUREFOOT_ISA" in warning and "RoPE" not in warning
    assert all(name in warning for name in ("float32 GEMMs", "int4 GEMMs", "bfloat16 attention", "SiLU", "sampling"))
    monkeypatch.setenv("SUREFOOT_ISA", "portable")
    assert fingerprint(tiny) == sound and len(warnings(caplog)) == 1


def test_tables_that_are_rounded_wrongly_are_named_too(tiny, monkeypatch, caplog):
    sound = fingerprint(tiny)
    monkeypatch.setattr(known_answer, "_checked", {})
    with rounding_wrongly():
        spoilt = fingerprint(tiny)
    [warning] = warnings(caplog)
    assert spoilt != sound and "the RoPE table" in warning and "floating-point mode" in warning


if __name__ == "__main__":
    known_answer.STORED.write_text(json.dumps(results(), indent=1) + "\n")

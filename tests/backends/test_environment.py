"""SUREFOOT_ISA and SUREFOOT_THREADS."""

import re
import subprocess
from contextlib import closing

import pytest

from surefoot.backends.cpu import _native
from surefoot.backends.cpu.backend import CpuBackend, supported_isas
from surefoot.errors import ConfigError


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    monkeypatch.delenv("SUREFOOT_ISA", raising=False)
    monkeypatch.delenv("SUREFOOT_THREADS", raising=False)


def test_the_default_is_the_fastest_instruction_set():
    assert supported_isas()[-1] == "portable"
    with closing(CpuBackend(threads=1)) as backend:
        assert backend.description == f"{supported_isas()[0]}, 1 thread"


@pytest.mark.parametrize("isa", supported_isas())
def test_the_environment_picks_the_instruction_set_and_threads(monkeypatch, isa):
    monkeypatch.setenv("SUREFOOT_ISA", isa.upper())
    monkeypatch.setenv("SUREFOOT_THREADS", "7")
    with closing(CpuBackend()) as backend:
        assert backend.description == f"{isa}, 7 threads"


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("SUREFOOT_ISA", "avx2" if "neon" in supported_isas() else "neon")
    with pytest.raises(ConfigError, match=f"SUREFOOT_ISA is .* only {', '.join(supported_isas())}"):
        CpuBackend()


@pytest.mark.parametrize("threads", ["0", "-1", "1025", "two", "1.5", "²", pytest.param("9" * 5000, id="huge")])
def test_a_bad_thread_count_is_refused(monkeypatch, threads):
    monkeypatch.setenv("SUREFOOT_THREADS", threads)
    with pytest.raises(ConfigError, match="SUREFOOT_THREADS must be an integer from 1 to 1024"):
        CpuBackend()


def test_the_kernels_take_nothing_from_libm_that_could_differ():
    """sqrt is exact, and only sets errno there."""
    listed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", _native.__file__], text=True)
    names = {line.split()[-1].partition("@")[0] for line in listed.splitlines()}
    inexact = re.compile(r"(exp(2|10|m1)?|log(2|10|1p)?|pow|a?(sin|cos|tan)h?|sincos|atan2|erfc?|cbrt|hypot)[fl]?")
    assert "memcpy" in names and not list(filter(inexact.fullmatch, names))

"""The command, in a process of its own and on the real clock."""

import json
import shlex
import signal

from support.forking import forked
from support.serving import PATIENCE_SECONDS, run_surefoot, wait_until
from support.tiny_drafters import write_tiny_drafter
from surefoot.config.options import EngineOptions
from surefoot.training.forecast import forecast
from surefoot.training.storage import open_tensors

SAVE_OFTEN = "import surefoot.training.run as run; run.SECONDS_PER_SHARD = run.SECONDS_PER_SAVE = 0.01"


def test_a_run_survives_each_signal_and_ends_by_saying_how_to_use_the_drafter(cycling, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_THREADS", "1")  # torch's threads would spin against the other tests.
    output = tmp_path / "my drafter"
    arguments = ["train-drafter", cycling, "--method", "dflash2", "--output", output, "--minutes"]

    def interrupt(number, prelude, ready):
        (log_file := tmp_path / "log").write_text("")
        with forked(*arguments, 10, prelude=prelude, log_file=log_file) as process:
            wait_until(lambda: process.poll() is not None or ready())
            process.send_signal(number)
            process.wait(PATIENCE_SECONDS)
            log = log_file.read_text()
            assert "Traceback" not in log
            assert ("The same command resumes" in log) == (number != signal.SIGKILL)
            return process.returncode

    def shards():
        return len(list(output.glob("training/replies/*.safetensors")))

    def saved_at():
        weights = output / "model.safetensors"
        return weights.stat().st_mtime_ns if weights.exists() else 0

    assert interrupt(signal.SIGKILL, SAVE_OFTEN, shards) == -signal.SIGKILL
    count = shards()
    assert interrupt(signal.SIGINT, SAVE_OFTEN, lambda: shards() > count) == 130
    assert not saved_at()

    skip_writing = f"{SAVE_OFTEN}; run.WRITING_SHARE = 0"
    assert interrupt(signal.SIGKILL, skip_writing, saved_at) == -signal.SIGKILL
    before = saved_at()
    assert interrupt(signal.SIGTERM, skip_writing, lambda: saved_at() > before) == 143

    with open_tensors(output / "training/state.safetensors") as (_, facts):
        done = run_surefoot(*arguments, (facts["seconds"] + 0.5) / 60, prelude=skip_writing)
    assert done.returncode == 0, done.stderr
    assert "training on cpu: " in done.stderr
    assert "\x1b" not in done.stderr
    assert "Held-out acceptance length: " in done.stdout
    assert "Estimated speedup for one request on this machine: " in done.stdout
    *words, config = shlex.split(done.stdout.splitlines()[-1])
    assert words == ["surefoot", "serve", str(cycling), "--speculative-config"]
    assert json.loads(config) == {"method": "dflash", "model": str(output)}


def test_a_drafter_that_will_not_pay_is_called_so(tiny, tmp_path):
    said = forecast(EngineOptions(model=str(tiny)), write_tiny_drafter(tmp_path, tiny, "dspark"), 1.01)
    assert "The drafter will not pay" in said and "A lookup, which needs no drafter" in said

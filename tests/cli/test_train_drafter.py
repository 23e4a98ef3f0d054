"""The command's flags. tests/training has what it does."""

import logging
import shlex

import pytest
import torch

from support.fixed_model import write_fixed_model
from surefoot import ConfigError
from surefoot.checkpoint import files
from surefoot.checkpoint.files import FolderFiles, HubAccess


@pytest.fixture
def train(in_process, tmp_path):
    threads = torch.get_num_threads()
    yield lambda *flags: in_process("train-drafter", "owner/model", "--output", tmp_path / "out", *flags)
    torch.set_num_threads(threads)


def test_the_engine_flags_reach_the_hub_the_engine_and_torch(train, tmp_path, monkeypatch, capsys, caplog):
    model, asked = write_fixed_model(tmp_path / "model"), set()

    def on_hub(name, revision, access):
        asked.add((name, revision, access))
        return FolderFiles(name, model, access)

    monkeypatch.setattr(files, "_on_hub", on_hub)
    monkeypatch.setattr("surefoot.checkpoint.gguf.files.on_hub", lambda *_: None)
    monkeypatch.setattr("surefoot.training.writing.REQUESTS_AT_ONCE", 2)
    monkeypatch.setenv("SUREFOOT_THREADS", "1")
    caplog.set_level(logging.INFO, "surefoot")
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    where = ["--revision", "v1", "--download-dir", "my models"]
    flags = ["--method=dflash", "--minutes=1e-6", "--prompts", prompts, "--hf-token=SECRET", "--device=cpu"]
    assert train(*flags, *where, "--threads=2") == 0
    assert asked == {("owner/model", "v1", HubAccess("my models", "SECRET"))}
    assert torch.get_num_threads() == 2 and caplog.text.count(" 2 threads)") == 2  # For the replies and the estimate.
    assert shlex.split(capsys.readouterr().out.splitlines()[-1])[2:-1] == [
        "owner/model",
        *where,
        "--speculative-config",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--method eagle", "dflash.*dflash2.*dspark"),
        ("--method dspark --minutes 0", "--minutes must be above 0"),
        ("--method dspark --minutes nan", "--minutes must be above 0"),
        ("--method dspark --threads 0", "threads must be an integer from 1"),
        ("--method dspark --max-num-seqs 4", "No such option"),
        ("--method dflash --draft-vocab-size 64", "use --method dspark"),
        ("--method dspark --prompts absent.txt", "Cannot read the prompts in absent.txt: No such file"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(train, tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(files, "_on_hub", lambda *_: pytest.fail("The hub was asked."))
    with pytest.raises(ConfigError, match=cause):
        train(*line.split())
    assert not (tmp_path / "out").exists()

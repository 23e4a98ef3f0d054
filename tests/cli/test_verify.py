import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot.runner.model_runner import ModelRunner


@pytest.fixture
def verify(in_process, tiny, capsys, monkeypatch):
    """Runs the command in this process, so that a fault can be planted."""
    monkeypatch.setenv("COLUMNS", "250")

    def run(*flags):
        return in_process("verify", tiny, "--max-num-batched-tokens", 32, *flags), capsys.readouterr().out

    return run


def by_name(output):
    return {path["name"]: path for path in json.loads(output)["paths"]}


def test_every_fast_path_runs_and_every_graph_is_checked(verify, tiny):
    drafter = json.dumps({"model": str(tiny), "num_speculative_tokens": 3})
    status, output = verify(
        "--json", "-cc.cudagraph_mode=FULL_AND_PIECEWISE", "--speculative-config", drafter, "--port", "1"
    )
    result = json.loads(output)
    assert (status, result["same"], result["first_difference"]) == (0, True, None)
    assert [(path["ran"], path["same"]) for path in result["paths"]] == [(True, True)] * 14
    assert result["mean_acceptance_length"] > 3 and result["drafter_check"]["verdict"] == "sound"
    assert {"model drafts accepted", "lookup drafts accepted"} < by_name(output).keys()
    assert all(runner["checked_graphs"] == runner["graphs"] > 0 for runner in result["report"]["runners"].values())


def test_paths_that_did_not_run_are_not_vouched_for(verify):
    status, output = verify("--enforce-eager", "--no-async-scheduling")
    assert status == 0
    assert re.search(r"target whole graphs\W+no\W+-", output) and re.search(r"overlap\W+no\W+-", output)
    assert re.search(r"batching\W+yes, \d+ steps\W+yes", output)
    assert "replies equal the reference run" in output


def test_a_difference_is_traced_to_its_path_and_token(verify, monkeypatch):
    real = ModelRunner._write_rows

    def spoil_cached_blocks(self, plan):
        real(self, plan)
        if len(plan.batch) == 1 and any(admission.computed for admission in plan.new_requests):
            self.backend.synchronize()
            self.graph_runners[0].buffers.kv_caches[0].values[:64].mul_(1.5)

    monkeypatch.setattr(ModelRunner, "_write_rows", spoil_cached_blocks)
    status, output = verify("--json")
    paths = by_name(output)
    assert (status, json.loads(output)["same"], paths["prefix cache"]["same"]) == (1, False, False)
    difference = paths["prefix cache"]["first_difference"]
    assert difference["position"] == 0 and difference["logprob"] != difference["reference_logprob"]
    status, output = verify()
    assert status == 1 and re.search(r"prefix cache\W+yes, \d+ tokens\W+NO\W+round .*token 0: id \d+", output)


def altered(model, folder, change):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    save_file({name: change(name, tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("adaptive", ["true", "false"])
def test_a_drafter_with_shuffled_embeddings_fails_by_name(verify, tiny, tmp_path, adaptive):
    dead = altered(tiny, tmp_path, lambda name, t: t[torch.randperm(len(t))] if "embed" in name else t)
    status, output = verify("--spec-model", dead, "--spec-tokens=2", f"-sc.enable_adaptive_verification={adaptive}")
    assert status == 1 and f"The drafter {dead} is DEAD" in output and "replies equal the reference run" in output


def test_a_weak_drafter_passes(verify, tiny, tmp_path):
    weak = altered(tiny, tmp_path, lambda _, t: t * (1 + 0.3 * torch.randn(t.shape)).to(t))
    status, output = verify("--json", "--spec-model", weak, "--spec-tokens=2")
    check = json.loads(output)["drafter_check"]
    assert (status, check["verdict"]) == (0, "sound") and check["accepted_tokens"] < 0.2 * check["new_tokens"]


@pytest.mark.parametrize("flag", ["--load-format=dummy", "--skip-tokenizer-init"])
def test_without_real_weights_or_a_tokenizer_only_the_drafter_is_not_judged(verify, tiny, flag):
    status, output = verify("--spec-model", tiny, flag, "--enforce-eager")
    assert status == 0 and f"The drafter {tiny} was not judged" in output and "replies equal the reference" in output

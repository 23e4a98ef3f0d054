"""A drafter's cost goes by the weights that one token reads, in it and in the target."""

import pytest

from support.engines import engine_for
from support.families import tiny_family, write_family
from support.oracle import load_oracle
from support.plain_chains import PlainMtp
from surefoot.spec_decode.costs import DrafterCost

GLM = "Glm4MoeForCausalLM"


def read_by_a_token(module):
    """From transformers' parameters, in elements."""
    matrices = {name: each for name, each in module.named_parameters() if each.dim() > 1 and "embed_tokens" not in name}
    return sum(each[:2].numel() if ".experts." in name else each.numel() for name, each in matrices.items())


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = load_oracle(write_family(folder := tmp_path_factory.mktemp("glm"), GLM))
    (mtp := PlainMtp(model)).save_into(folder)
    return folder, model, mtp


def ratio(folder, monkeypatch, **speculation):
    costs, usual = [], DrafterCost.of
    monkeypatch.setattr(DrafterCost, "of", lambda *given: costs.append(usual(*given)) or costs[-1])
    with engine_for(folder, enforce_eager=True, speculative_config={"num_speculative_tokens": 2, **speculation}):
        return costs[0].weight_ratio


def test_mtp_reads_its_chosen_experts_and_the_targets_head(target, monkeypatch):
    folder, model, mtp = target
    expected = (read_by_a_token(mtp) + model.lm_head.weight.numel()) / read_by_a_token(model)
    assert ratio(folder, monkeypatch, method="mtp") == expected


def test_a_draft_model_of_half_the_bytes(target, monkeypatch):
    folder, model, _ = target
    drafter = tiny_family("Qwen3MoeForCausalLM")  # In bfloat16.
    expected = read_by_a_token(load_oracle(drafter)) / (2 * read_by_a_token(model))
    assert ratio(folder, monkeypatch, model=str(drafter)) == expected

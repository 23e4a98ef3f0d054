"""The published files, read by others."""

import pytest
import torch
from dflash import model as dflash
from safetensors.torch import load_file

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.models.loader import ModelSource
from surefoot.training.recipe import Recipe
from surefoot.training.replies import ReplyStore
from surefoot.training.target import Target
from surefoot.training.trainer import Trainer

CPU = torch.device("cpu")


def reopen(model, method, folder):
    store = ReplyStore(folder / "training/replies")
    target = Target(ModelSource(Checkpoint.open(str(model)), "auto"), CPU)
    drafter = Trainer(Recipe(method=method), target, store, folder / "training/state.safetensors").drafter
    reply = store.held_out[0]
    return drafter, store.hidden_states(reply, CPU)[0], reply.token_ids, reply.anchors


@torch.no_grad()
@pytest.mark.parametrize(("method", "architecture"), [("dflash", "DFlashDraftModel"), ("dflash2", "DFlash2DraftModel")])
def test_the_dflash_package_loads_the_drafter_and_agrees_with_it(cycling, trained, method, architecture):
    with torch.enable_grad():
        folder, _ = trained(method)
    oracle, loading = getattr(dflash, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    drafter, aux_hidden_states, token_ids, anchors = reopen(cycling, method, folder)
    assert oracle.target_layer_ids == list(drafter.target.aux_layers)
    ours = drafter(aux_hidden_states, token_ids, anchors)
    for index in (0, 7, -1):
        anchor = int(anchors[index])
        block = torch.tensor([token_ids[anchor], *[oracle.mask_token_id] * (oracle.block_size - 1)])
        theirs = oracle(
            position_ids=torch.arange(anchor + len(block))[None],
            noise_embedding=drafter.target.embedding[block][None],
            target_hidden=aux_hidden_states[None, :anchor],
        )[:, 1:]
        torch.testing.assert_close(ours[index], theirs[0], atol=1e-4, rtol=1e-4)
        if method == "dflash2":
            head = drafter.target.head
            drafts, _, _ = oracle.propose(theirs, block[:1], lambda hidden, head=head: hidden @ head.T, 0)
            previous = torch.cat([block[:1], drafts[0, :-1]])
            logits = ours[index] @ head.T
            scores, ids = drafter.candidate_selector(ours[index], previous, torch.arange(len(head)), logits)
            assert ids[range(3), scores.argmax(-1)].tolist() == drafts[0].tolist()


def test_dflash2_has_its_codebooks_named_as_in_released_files(trained):
    names = set(load_file(trained("dflash2")[0] / "model.safetensors"))
    assert {"candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"} <= names


def test_dspark_carries_the_targets_embedding_and_head(cycling, trained):
    ours, target = load_file(trained("dspark")[0] / "model.safetensors"), load_file(cycling / "model.safetensors")
    assert ours["embed_tokens.weight"].equal(target["model.embed_tokens.weight"])
    assert ours["lm_head.weight"].equal(target["lm_head.weight"])


def test_confidence_is_high_on_a_target_that_was_learnt_and_low_on_one_that_cannot_be(
    cycling, tiny, trained, train, tmp_path
):
    def mean_confidence(model, folder):
        drafter, aux_hidden_states, token_ids, anchors = reopen(model, "dspark", folder)
        with torch.no_grad():
            first_rows = drafter(aux_hidden_states, token_ids, anchors)[:, 0]
            odds = drafter.confidence_head(first_rows, drafter.markov_head.markov_w1(token_ids[anchors]))
        return odds.sigmoid().mean()

    train(tmp_path, seconds=60, model=tiny)
    assert mean_confidence(tiny, tmp_path) < 0.4
    assert mean_confidence(cycling, trained("dspark")[0]) > 0.6

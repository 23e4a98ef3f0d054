"""A wrong drafter leaves the output right, so these tests compare what the drafter itself computes."""

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.engines import engine_for, make_requests, params, random_ids, reference
from support.plain_drafter import PlainDSpark, Proposal
from support.tiny import write_tiny_llama
from support.tiny_drafters import KINDS, METHODS, write_tiny_drafter

PROMPT = (random_ids(45), params(max_tokens=60))
# How many right drafts each verify step is given. A random drafter earns none, and context must follow them too.
ACCEPTED = (0, 2, 8, 1, 0, 3)
BIG_LOGITS = {"input_embedding_scale": 2.5, "output_multiplier": 3.0, "final_logit_softcapping": 12.0}


class PublishedDFlash:
    def __init__(self, folder, target, kind):
        self._model = (DFlash2DraftModel if kind == "dflash2" else DFlashDraftModel).from_pretrained(folder)
        self._embed = target.model.embed_tokens
        # The package has no reduced vocabulary, but it takes any head.
        tensors = load_file(folder / "model.safetensors")
        self._head_weight = tensors.get("lm_head.weight", target.lm_head.weight)
        self._offsets = tensors.get("d2t")

    @torch.no_grad()
    def propose(self, target_states, anchor, count):
        model = self._model
        block = torch.tensor([[anchor] + [model.mask_token_id] * count])
        hidden = model(
            position_ids=torch.arange(len(target_states[0]) + 1 + count)[None],
            noise_embedding=self._embed(block) * model.config.dflash_config.get("input_embedding_scale", 1),
            target_hidden=extract_context_feature(target_states, model.target_layer_ids)[None],
        )
        if isinstance(model, DFlash2DraftModel):
            tokens = model.propose(hidden[:, 1:], block[:, 0], self._head, temperature=0)[0][0]
        else:
            tokens = model.compute_logits(hidden[0, 1:], self._head).argmax(-1)
        return Proposal(hidden[0], (tokens if self._offsets is None else tokens + self._offsets[tokens]).tolist())

    def _head(self, hidden):
        return hidden @ self._head_weight.T


def drafts_of(proposals):
    return {position: proposal.tokens for position, proposal in proposals.items()}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("target"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def answer(target):
    """The prompt and the target's greedy reply."""
    return PROMPT[0] + list(reference(target, [PROMPT])[0].token_ids)


@pytest.fixture(scope="module")
def target_model(target):
    return AutoModelForCausalLM.from_pretrained(target)


@pytest.fixture(scope="module")
def target_states(target_model, answer):
    """transformers gives the last layer's output after the final norm. Engines take it before."""
    unnormed = []
    with torch.no_grad(), target_model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.extend(inputs)):
        *earlier, _ = target_model(torch.tensor([answer]), output_hidden_states=True).hidden_states
    return [states[0] for states in earlier + unnormed]


@pytest.fixture
def engine_proposals(target, answer):
    def run(folder, kind, count, adaptive=False, **flags):
        """What the engine proposes at each anchor, by the anchor's position. Confidences are running products."""
        speculation = {"method": METHODS[kind], "model": str(folder), "num_speculative_tokens": count}
        speculation |= {"enable_adaptive_verification": adaptive}
        flags = {"async_scheduling": False, "max_num_seqs": 2, "max_num_batched_tokens": 64} | flags
        proposals = {}
        with engine_for(target, speculative_config=speculation, **flags) as engine:
            if adaptive:
                engine.drafting.dictate([count, 2])
            buffers = engine.runner.graph_runners[1].buffers
            table = buffers.requests.table
            engine.add(*make_requests(engine, [PROMPT]))
            for accepted in ACCEPTED:
                while not (updates := engine.step()):
                    pass
                assert updates[0].error is None
                engine.runner.backend.synchronize()
                length = int(table.num_tokens[0])
                assert table.tokens[0, :length].tolist() == answer[:length]
                drafts = table.tokens[0, length : length + int(table.num_drafts[0])]
                (hidden,) = (rows for key, rows in buffers.scratch.items() if key.name == "normed")
                survival = table.survival[0, :count].clone() if adaptive else None
                proposals[length - 1] = Proposal(hidden.clone(), drafts.tolist(), survival)
                right = min(accepted, len(drafts))
                drafts[:right] = torch.tensor(answer[length : length + right])
        assert adaptive or max(proposals) - min(proposals) >= sum(1 + min(n, count) for n in ACCEPTED[:-1])
        return proposals

    return run


@pytest.fixture
def compare(tmp_path, target, target_model, target_states, answer, engine_proposals):
    def compare(kind, options, count=None, adaptive=False, **flags):
        folder = write_tiny_drafter(tmp_path, target, kind, **options)
        oracle = PlainDSpark(folder, target_model) if kind == "dspark" else PublishedDFlash(folder, target_model, kind)
        count = count or (8 if kind == "dspark" else 7)
        drafted = []
        for position, got in engine_proposals(folder, kind, count, adaptive, **flags).items():
            expected = oracle.propose([states[:position] for states in target_states], answer[position], count)
            torch.testing.assert_close(got.hidden[: len(expected.hidden)], expected.hidden, rtol=0, atol=1e-4)
            if adaptive:
                torch.testing.assert_close(got.confidences, expected.confidences.cumprod(0), rtol=1e-4, atol=0)
            assert got.tokens == expected.tokens[: len(got.tokens) if adaptive else None]
            drafted += got.tokens
        assert len(set(drafted)) > 3

    return compare


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"layers": "sliding"},
        {"layers": "sliding", "causal": False},
        {"layers": "sliding", "causal": False, "window": 21},
        {"layers": "mixed", "num_hidden_layers": 3},
        {"layers": "mixed", "causal": False},
        {"attention_bias": True, "target_layer_ids": [2, 0, 1]},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}},
        BIG_LOGITS,
    ],
    ids=str,
)
def test_dflash_equals_the_published_model(compare, kind, options):
    compare(kind, options)


def test_dflash2_with_a_longer_convolution_and_more_candidates(compare):
    compare("dflash2", {"conv_kernel_size": 3, "conv_group_size": 4, "selector_rank": 20, "selector_top_k": 16})


def test_dflash2_as_transformers_saves_it(tmp_path, target, engine_proposals):
    released, saved = write_tiny_drafter(tmp_path / "released", target, "dflash2"), tmp_path / "saved"
    DFlash2DraftModel.from_pretrained(released).save_pretrained(saved, save_original_format=False)
    assert "candidate_selector.successor_codebook.weight" in load_file(saved / "model.safetensors")
    assert drafts_of(engine_proposals(saved, "dflash2", 7)) == drafts_of(engine_proposals(released, "dflash2", 7))


def test_dflash_with_a_reduced_vocabulary(compare):
    compare("dflash", {"draft_vocab_size": 100})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"markov_rank": 0, "enable_confidence_head": False},
        {"own_embeddings": False},
        {"target_layer_ids": [-1, 1]},
        {"target_layer_ids": [3]},
        {"draft_vocab_size": 100},
    ],
    ids=str,
)
def test_dspark_equals_the_plain_reference(compare, options):
    compare("dspark", options)


def test_dspark_with_the_rows_of_dflash(compare):
    compare("dspark", {"sample_from_anchor": False}, count=7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"confidence_head_with_markov": False},
        {"confidence_head_with_markov": False, "markov_rank": 0},
        {"draft_vocab_size": 100},
    ],
    ids=str,
)
def test_dspark_confidences(compare, options):
    compare("dspark", options, adaptive=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 3])
def test_a_block_shorter_than_trained(compare, kind, count):
    compare(kind, {}, count)


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_chunked_prefill(compare, kind):
    compare(kind, {}, max_num_batched_tokens=16)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("dflash", {"layers": "mixed"}), ("dflash2", {"layers": "mixed", "causal": False}), ("dspark", {})],
    ids=str,
)
def test_with_attention_in_torch(compare, kind, options):
    compare(kind, options, attention_backend="torch")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dflash", {"layers": "mixed", "draft_vocab_size": 100}),
        ("dflash2", {"layers": "sliding", "causal": False}),
        ("dspark", {"target_layer_ids": [-1, 2]}),
        ("dspark", {"sample_from_anchor": False, "draft_vocab_size": 100, "own_embeddings": False}),
    ],
    ids=str,
)
def test_the_speculators_format_gives_the_same_drafts(tmp_path, target, engine_proposals, kind, options):
    def drafts(format):
        folder = write_tiny_drafter(tmp_path / format, target, kind, format=format, **options)
        return drafts_of(engine_proposals(folder, kind, 7))

    native = drafts("native")
    assert {len(tokens) for tokens in native.values()} == {7}
    assert drafts("speculators") == native

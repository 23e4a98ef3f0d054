"""Compares the engine with the MTP and EAGLE-3 of speculators 0.9, at each depth. The suite does not collect it.

That library pins an older transformers, so install it and what it imports beside the environment:

    pip install --target ../speculators --no-deps speculators hs-connectors loguru pydantic-settings python-dotenv \\
        datasets pyarrow pandas python-dateutil six dill multiprocess xxhash
    PYTHONPATH=../speculators TORCHDYNAMO_DISABLE=1 pytest tests/spec_decode/against_speculators.py
"""

import pytest
import torch
from spec_decode.test_chain_oracles import TAPS, compare
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.mtp.converter import MTPConverter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

from support.families import write_family
from support.oracle import load_oracle
from support.plain_chains import PlainChain, PlainEagle3, PlainMtp
from support.tiny import write_tiny_llama


class PublishedMtp(PlainChain):
    """Its `forward` drops the keys of earlier depths, which serving keeps, so this calls its layer."""

    def __init__(self, target, folder):
        super().__init__(target)
        self.model = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=target.config.get_text_config()))
        missing, unexpected = self.model.load_state_dict(MTPConverter().convert_to_state_dict(folder), strict=False)
        assert not unexpected and not any("mtp_layers" in name for name in missing)

    states = PlainMtp.states

    def forward(self, states, following):
        positions = torch.arange(following.shape[1])[None]
        mask = torch.where(positions <= positions.T, 0.0, -torch.inf)[None, None]
        angles = self.model.rotary_emb(states, positions.expand(3, 1, -1))
        return (self.model.mtp_layers[0](states, self.embed(following), mask, positions, angles),) * 2


class PublishedEagle3:
    """The library's own forward pass, as in training, with each draft in turn given as the next id."""

    def __init__(self, plain, model):
        self.states, self._token_ids, self._model = plain.states, plain.token_ids, model

    @torch.no_grad()
    def propose(self, states, token_ids, count):
        following, last = list(token_ids[1:]), len(token_ids) - 2
        for depth in range(count):
            ids, normed = torch.tensor([following]), []
            aux = torch.nn.functional.pad(states[:, : last + 1], (0, 0, 0, depth))
            with self._model.lm_head.register_forward_pre_hook(lambda _, given, normed=normed: normed.extend(given)):
                self._model(aux, ids, torch.zeros_like(ids), ttt_steps=depth + 1)
            following.append(int(self._token_ids[self._model.lm_head(normed[-1][0, last]).argmax()]))
        return following[-count:], torch.stack([each[0, last] for each in normed])


@pytest.mark.parametrize("architecture", ["Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForCausalLM"])
def test_mtp(tmp_path, architecture):
    model = load_oracle(write_family(tmp_path, architecture))
    PlainMtp(model).save_into(tmp_path)
    compare(tmp_path, PublishedMtp(model, tmp_path), {"method": "mtp"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_before_residual": True, "norm_before_fc": True},
        {"kind": "qwen3", "fc_norm": True, "norm_output": True},
        {"layers": {"num_hidden_layers": 2, "attention_bias": True}},
    ],
    ids=str,
)
def test_eagle3_as_the_library_saves_it(tmp_path, options):
    """No sliding window: in training it stays where it was at the first depth, and in serving it moves on."""
    target = write_tiny_llama(tmp_path / "target", num_hidden_layers=8)
    plain = PlainEagle3(load_oracle(target), TAPS, draft_vocab_size=100, **options)
    serving = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(str(target)),
    )
    layers = plain.fields | {"model_type": plain.kind}
    config = Eagle3SpeculatorConfig(transformer_layer_config=layers, speculators_config=serving, **plain.options)
    config.transformer_layer_config._attn_implementation = "eager"
    model = Eagle3DraftModel(config)
    assert not model.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    model.d2t.copy_(plain.token_ids - torch.arange(100))
    model.save_pretrained(tmp_path / "drafter")
    compare(target, PublishedEagle3(plain, model), {"model": str(tmp_path / "drafter")})

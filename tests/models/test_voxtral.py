"""Voxtral without its encoder. tests/multimodal/audio has the rest."""

import pytest

from support.engines import FIXED_DRAFTS, crowd, engine_for, play
from support.families import tiny_family
from support.families.voxtral import VOXTRAL
from surefoot.config.options import EngineOptions
from surefoot.engine.startup import Sources


def served(**flags):
    with engine_for(tiny_family(VOXTRAL), enforce_eager=True, max_num_seqs=2, **flags) as engine:
        return engine.info, play(engine, crowd(2))


def test_text_and_the_digest_of_the_weights_are_the_same_without_it():
    (whole, expected), (text, found) = served(), served(language_model_only=True)
    assert whole.audio and text.audio is None
    assert (found, text.weights_digest) == (expected, whole.weights_digest)


@pytest.mark.parametrize("flags", [{"language_model_only": True}, {"limit_mm_per_prompt": {"audio": 0}}], ids=str)
def test_it_takes_no_memory_in_the_target_or_a_draft_model(flags):
    model = str(tiny_family(VOXTRAL))
    drafts = {"model": model, **FIXED_DRAFTS}
    whole, text = (Sources(EngineOptions(model=model, speculative_config=drafts, **each)) for each in ({}, flags))
    assert text.target.weight_bytes == text.drafter.spec.weight_bytes < whole.target.weight_bytes
    assert whole.drafter.spec.weight_bytes == whole.target.weight_bytes
    assert not text.target.shape_only.needs.kv_caches[text.target.config.num_hidden_layers :]

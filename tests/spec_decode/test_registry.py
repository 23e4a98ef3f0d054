"""A drafting method is a spec, a line of the registry and a row of keys. The engine needs no other edit."""

import pytest

from support.engines import FIXED_DRAFTS, crowd, engine_for, play, reference
from surefoot import ConfigError
from surefoot.config.options import EngineOptions
from surefoot.config.speculative import METHODS, Method
from surefoot.spec_decode.draft_model import DraftModelSpec
from surefoot.spec_decode.registry import DRAFTERS


def test_every_method_has_its_keys_and_its_code():
    assert [name for name, method in METHODS.items() if "model" in method.keys] == list(DRAFTERS)


def test_a_new_method_drafts_from_the_targets_checkpoint(tiny, monkeypatch):
    monkeypatch.setitem(METHODS, "self", Method(("quantization",), in_target=True))
    monkeypatch.setitem(DRAFTERS, "self", DraftModelSpec)
    config = {"method": "self", "quantization": "int8", "num_speculative_tokens": 2, **FIXED_DRAFTS}
    with pytest.raises(ConfigError, match="self has no use for speculative_config's model"):
        EngineOptions(model=str(tiny), speculative_config=config | {"model": "other"})
    with engine_for(tiny, speculative_config=config) as engine:
        assert play(engine, crowd(2)) == reference(tiny, crowd(2))
        acceptance = engine.stats().acceptance
        assert acceptance.accepted_tokens > acceptance.draft_tokens / 2

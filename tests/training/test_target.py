"""Training reads the ends of a model by itself, and they must be those that the engine runs."""

from contextlib import closing

import numpy as np
import pytest
import torch

from support.engines import REFERENCE, make_requests, params, random_ids, stream_updates
from support.families import write_family
from support.fixed_model import edit_json
from support.tiny import write_tiny_llama
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore
from surefoot.models.loader import ModelSource
from surefoot.models.registry import ARCHITECTURES
from surefoot.training.target import Target


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "tied, with a head that differs"])
def test_the_last_hidden_state_gives_the_engines_logprobs(architecture, tmp_path):
    if architecture in ARCHITECTURES:
        model = str(write_family(tmp_path, architecture))
    else:
        model = str(write_tiny_llama(tmp_path))
        edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    target = Target(ModelSource(Checkpoint.open(model), "auto"), torch.device("cpu"))
    with closing(EngineCore(EngineOptions(model=model, **REFERENCE), [target.last_aux_layer])) as engine:
        (request,) = make_requests(engine, [(random_ids(9), params(0, max_tokens=1))])
        (update,) = stream_updates(engine, [request])
    hidden_state = torch.from_numpy(np.concatenate(request.aux_hidden_states))[-1]
    found = target.logits(hidden_state, target.head).log_softmax(0)
    (expected,) = update.delta.logprobs
    assert {token: float(found[token]) for token in expected} == pytest.approx(
        {token: entry.logprob for token, entry in expected.items()}, abs=1e-4
    )

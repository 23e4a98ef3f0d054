import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.engines import MODES, make_requests, params, random_ids, stream_updates
from support.tiny import write_tiny_llama
from surefoot.config.options import EngineOptions
from surefoot.config.speculative import NO_DRAFTS
from surefoot.engine.core import EngineCore


def test_they_are_the_hidden_states_of_transformers_in_every_mode(tmp_path):
    model = write_tiny_llama(tmp_path, num_hidden_layers=3)
    prompts = [(random_ids(20 + index), params(index, max_tokens=25)) for index in range(3)]
    aux_hidden_states = []
    for mode in MODES:
        flags = {"enable_prefix_caching": False, "num_gpu_blocks_override": 6, "max_num_batched_tokens": 16}
        flags["speculative_config"] = NO_DRAFTS
        engine = EngineCore(
            EngineOptions(model=model, compilation_config={"cudagraph_mode": mode}, **flags), (1, -1, 0)
        )
        requests = make_requests(engine, prompts)
        list(stream_updates(engine, requests))
        engine.close()
        assert engine.stats().counters.preemptions > 0
        aux_hidden_states.append([np.concatenate(request.aux_hidden_states).tolist() for request in requests])
    assert aux_hidden_states == [aux_hidden_states[0]] * len(MODES)

    oracle = AutoModelForCausalLM.from_pretrained(model)
    for request, found in zip(requests, aux_hidden_states[0], strict=True):
        states = oracle(torch.tensor([request.token_ids[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[2], states[0], states[1]], dim=2)[0].detach()
        assert np.array(found) == pytest.approx(expected.numpy(), abs=1e-4)

"""A whole start from a GGUF file, as users name it and when its header is wrong."""

import json
import random
from itertools import islice

import pytest

from support.gguf_bytes import LLAMA, LLAMA_TENSORS, mutations, write, write_splits
from surefoot import LLM, ConfigError, SamplingParams
from surefoot.config.options import EngineOptions
from surefoot.engine import memory
from surefoot.engine.startup import Sources
from surefoot.sampling_params import StructuredOutputsParams

SMALL = {"enforce_eager": True, "max_num_seqs": 1, "max_num_batched_tokens": 16}


def sources(path, **keywords):
    return Sources(EngineOptions.from_keywords(str(path), keywords))


def test_a_tag_finds_splits_that_chat_under_a_grammar(tmp_path):
    write_splits(tmp_path / "Q8_0" / "m-Q8_0", LLAMA | {"general.sampling.temp": 0.0}, LLAMA_TENSORS)
    schema = StructuredOutputsParams(json={"enum": ["a", "é"]})
    with LLM(f"{tmp_path}:q8_0", **SMALL) as llm:
        params = SamplingParams(max_tokens=20, structured_outputs=schema, bad_words=["a"])
        [reply] = llm.chat([{"role": "user", "content": "<|eos|>"}], params, use_tqdm=False)
        assert json.loads(reply.outputs[0].text) == "é" and reply.outputs[0].finish_reason == "stop"
        assert reply.prompt_token_ids.count(1) == 1 and llm.get_default_sampling_params().temperature == 0


def test_a_mutated_header_gives_an_error_or_a_model(tmp_path):
    path, loads = write(tmp_path / "m.gguf", LLAMA, LLAMA_TENSORS), 0
    for data, changes in islice(mutations(path, random.Random(0)), 150):
        path.write_bytes(data)
        try:
            assert sources(path).target.weight_bytes < 1 << 20, changes
        except ConfigError as error:
            assert str(error).isprintable() and len(str(error)) < 600, changes
        else:
            loads += 1
    assert 10 < loads < 150


def test_lengths_that_no_tensor_can_belie_have_limits(tmp_path, refused):
    def opened(key, value, **keywords):
        return sources(write(tmp_path / "m.gguf", LLAMA | {f"llama.{key}": value}, LLAMA_TENSORS), **keywords)

    with refused("sliding_window is 16777217, and the limit is 16,777,216"):
        opened("attention.sliding_window", 2**24 + 1)
    assert opened("context_length", 2**40, max_model_len=64).context == 64
    with pytest.raises(ConfigError, match="16,777,217 positions, and the limit is 16,777,216"):
        opened("context_length", 2**24 + 1)
    longest = opened("context_length", 2**24)
    memory.require_room_for_rope(longest.target, longest.context, 2 << 30)
    with pytest.raises(ConfigError, match=r"RoPE's tables .* need 2\.00 GiB"):
        memory.require_room_for_rope(longest.target, longest.context, (2 << 30) - 1)

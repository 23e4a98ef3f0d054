"""The served context chooses the factors of longrope."""

import json
import logging

import pytest

from support.engines import crowd, engine_for, play
from support.families import tiny_family, write_family
from support.families.dense import PHI3
from support.oracle import largest_error
from surefoot.checkpoint.config import Config
from surefoot.models.phi3 import read_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("phi3"), PHI3, original_max_position_embeddings=64)


def test_a_short_context_matches_transformers(model):
    assert largest_error(model, prompt_len=40, max_model_len=64, enforce_eager=True) < 1e-4


def test_the_context_that_is_served_chooses_even_if_memory_has_shortened_it(model, caplog):
    def served(**flags):
        caplog.clear()
        with engine_for(model, max_num_seqs=2, cudagraph_capture_sizes=[4], **flags) as engine:
            (line,) = [message for message in caplog.messages if "longrope" in message]
            return play(engine, crowd(2)), engine.info.fingerprint, "uses long_factor" in line

    caplog.set_level(logging.INFO)
    short, long = served(max_model_len=64), served(max_model_len=65)
    assert short[0] != long[0] and short[1] != long[1] and (short[2], long[2]) == (False, True)
    assert served(num_gpu_blocks_override=4, block_size=16) == short
    assert served() == long


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_the_older_names_of_longrope(name):
    fields = json.loads((tiny_family(PHI3) / "config.json").read_text())
    older = {key: value for key, value in fields["rope_parameters"].items() if key != "rope_type"} | {"type": name}
    assert read_config(Config(fields | {"rope_parameters": None, "rope_scaling": older})) == read_config(Config(fields))

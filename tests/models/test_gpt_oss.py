"""gpt-oss: the files of its releases, and what ends its replies."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import crowd, engine_for, params, play, reference
from support.families import tiny_family, write_family
from support.families.gpt_oss import GPT_OSS, write_mxfp4
from support.oracle import largest_error, load_oracle
from surefoot import LLM
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.errors import CheckpointError
from surefoot.models.loader import DummySource, ModelSource

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """In MXFP4, and in the floats that its codes stand for."""
    return write_mxfp4(tiny_family(GPT_OSS), tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("attention", ["auto", "torch"])
def test_mxfp4_matches_transformers(released, attention):
    model, twin = released
    assert largest_error(model, 40, oracle=load_oracle(twin), dtype="float32", attention_backend=attention) < 1e-4


def test_the_experts_are_held_as_stored(released):
    packed, floats = (ModelSource(Checkpoint.open(str(each)), "auto") for each in released)
    assert (packed.formats, floats.formats) == ("MXFP4 and bfloat16", "bfloat16")
    assert packed.weight_bytes == DummySource(packed.checkpoint, "auto").weight_bytes < floats.weight_bytes


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel_size": 2}], ids=["one rank", "two ranks"])
def test_mxfp4_gives_the_bits_of_the_reference(released, flags):
    model, _ = released
    with engine_for(model, max_num_seqs=4, cudagraph_capture_sizes=[4], **flags) as engine:
        assert play(engine, crowd(3)) == reference(model, crowd(3))


@pytest.mark.parametrize(
    ("name", "edit", "fault"),
    [
        ("down_proj_scales", None, "has no tensor .*down_proj_scales"),
        ("gate_up_proj_blocks", None, "has no tensor .*gate_up_proj"),
        ("gate_up_proj_bias", None, "has no tensor .*gate_up_proj_bias"),
        ("down_proj_blocks", lambda blocks: blocks[:, :, 1:], r"has shape \[6, 64, 2, 16\] where .* \[6, 64, 3, 16\]"),
        ("down_proj_scales", torch.Tensor.float, "down_proj_scales is stored as F32"),
    ],
)
def test_a_faulty_tensor_is_named_from_the_headers(released, tmp_path, name, edit, fault):
    tensors = load_file(released[0] / "model.safetensors")
    tensor = tensors.pop(f"{EXPERTS}.{name}")
    edited = {f"{EXPERTS}.{name}": edit(tensor).contiguous()} if edit else {}
    save_file(tensors | edited, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((released[0] / "config.json").read_text())
    with pytest.raises(CheckpointError, match=fault):
        _ = ModelSource(Checkpoint.open(str(tmp_path)), "auto").weight_bytes


def test_a_call_ends_a_reply_though_the_files_do_not_list_it(tmp_path):
    file = write_family(tmp_path, GPT_OSS, vocab_size=321) / "tokenizer_config.json"
    added = {"added_tokens_decoder": {"320": {"content": "<|call|>", "special": True}}}
    file.write_text(json.dumps(json.loads(file.read_text()) | added))
    with LLM(tmp_path, enforce_eager=True) as llm:
        (reply,) = llm.generate("a", params(logit_bias={320: 100}, ignore_eos=False))[0].outputs
    assert (reply.token_ids, reply.finish_reason) == ([320], "stop")

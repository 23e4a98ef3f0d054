import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny import write_tiny_llama
from surefoot.checkpoint.checkpoint import Checkpoint

NORM, HEAD = "model.norm.weight", "lm_head.weight"
DAMAGED = "is cut off or damaged"


def open_weights(folder):
    return Checkpoint.open(str(folder)).weights()


def replace_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def sharded(tmp_path):
    return write_tiny_llama(tmp_path / "sharded", shard_bytes=150_000)


@pytest.mark.parametrize("shard_bytes", [None, 60_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_and_ranges_of_rows(tmp_path, dtype, shard_bytes):
    folder = write_tiny_llama(tmp_path, dtype=dtype, shard_bytes=shard_bytes)
    expected = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    checkpoint = Checkpoint.open(str(folder))
    assert checkpoint.stored_dtype() == dtype
    assert all(checkpoint.shape_only_weights().shape(name) == tensor.shape for name, tensor in expected.items())
    with checkpoint.weights() as weights:
        for name, tensor in expected.items():
            assert name in weights
            for rows in (None, slice(3, 17), slice(20, None)):
                found = weights.read(name, tuple(tensor.shape), rows)
                torch.testing.assert_close(found, tensor if rows is None else tensor[rows], rtol=0, atol=0)
        weights.finish()


@pytest.mark.parametrize("rows", [slice(0, 8, 2), slice(60, 65), slice(5, 5)])
def test_rows_must_be_a_range_inside_the_tensor(folder, rows):
    with open_weights(folder) as weights, pytest.raises(ValueError, match="consecutive rows"):
        weights.read(NORM, (64,), rows)


def test_stored_dtype_goes_by_bytes(folder):
    replace_tensors(folder, {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(9, dtype=torch.float16)})
    assert Checkpoint.open(str(folder)).stored_dtype() == torch.float16


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs procfs")
def test_the_file_is_not_mapped(folder):
    with open_weights(folder) as weights:
        tensor = weights.read(HEAD, (320, 64))
        assert str(folder) not in Path("/proc/self/maps").read_text()
    assert tensor.abs().sum() > 0


def test_missing_and_misshapen_tensors(folder, refused):
    with open_weights(folder) as weights:
        assert "lm_head.bias" not in weights
        with refused("has no tensor lm_head.bias"):
            weights.read("lm_head.bias", (320,))
        with refused(r"lm_head.weight has shape \[320, 64\] where the config needs \[321, 64\]"):
            weights.read(HEAD, (321, 64), slice(0, 8))


def test_extra_tensors(folder, refused):
    names = (NORM, HEAD, "model.layers.0.self_attn.rotary_emb.inv_freq")
    replace_tensors(folder, {name: torch.ones(4) for name in names})
    with open_weights(folder) as weights:
        with refused("does not use: 'lm_head.weight' and 1 more"):
            weights.finish()
        weights.read(NORM, (4,))
        weights.skip(HEAD)
        weights.skip("not.there")
        weights.finish()


def test_integer_tensors(folder, refused):
    replace_tensors(folder, {NORM: torch.ones(4, dtype=torch.int8)})
    with refused("stored as I8"):
        Checkpoint.open(str(folder)).stored_dtype()
    with open_weights(folder) as weights, refused("stored as I8"):
        weights.read(NORM, (4,))


def with_header(header, data=b""):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def entry(shape, start, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], DAMAGED),
        (lambda data: data[:100], DAMAGED),
        (lambda data: b"", DAMAGED),
        (lambda data: data + b"\0", DAMAGED),
        (lambda data: b"<!DOCTYPE html>", DAMAGED),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (lambda data: data[:8] + b"?" + data[9:], DAMAGED),
        (lambda data: with_header([]), DAMAGED),
        (lambda data: with_header({"a": entry([-1], 0, 4)}, bytes(4)), DAMAGED),
        (lambda data: with_header({"a": entry([2], 0, 4)}, bytes(4)), DAMAGED),
        (lambda data: with_header({"a": entry([1], 0, 4), "b": entry([1], 2, 6)}, bytes(6)), DAMAGED),
    ],
)
def test_damaged_file(folder, refused, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with refused(f"model.safetensors .*{message}"):
        open_weights(folder)
    with refused(message):
        Checkpoint.open(str(folder)).shape_only_weights()


def test_file_cut_off_while_open(folder, refused):
    with open_weights(folder) as weights, refused(DAMAGED):
        os.truncate(folder / "model.safetensors", 3000)
        weights.read(NORM, (64,))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pickles.*Convert them"),
        ("model-00001-of-00002.safetensors", "Add the index"),
        ("notes.txt", "Download the model's weights"),
    ],
)
def test_no_usable_weights(folder, refused, name, message):
    (folder / "model.safetensors").rename(folder / name)
    with refused(f"has no model.safetensors.*{message}"):
        open_weights(folder)


def test_missing_shard(sharded, refused):
    next(sharded.glob("model-00002-*")).unlink()
    with refused("has no model-00002-of"):
        open_weights(sharded)


def test_tensor_in_two_shards(sharded, refused):
    save_file({HEAD: torch.ones(1)}, next(sharded.glob("model-00001-*")))
    with refused("'lm_head.weight' is in both"):
        open_weights(sharded)


@pytest.mark.parametrize(
    "shard", ["../model/model.safetensors", "{outside}", "a/../../b.safetensors", "..\\b.safetensors", "model.bin"]
)
def test_index_stays_inside_the_folder(folder, sharded, refused, shard):
    index = {"weight_map": {HEAD: shard.format(outside=folder / "model.safetensors")}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused("not a safetensors file inside the model's folder"):
        open_weights(sharded)


def test_empty_index(sharded, refused):
    (sharded / "model.safetensors.index.json").write_text("{}")
    with refused("weight_map is missing"):
        open_weights(sharded)

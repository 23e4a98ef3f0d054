"""What loading reads, and which tensors it takes."""

import os
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.engines import crowd, engine_for, play, reference
from support.families import tiny_family, write_family
from support.families.gpt_oss import GPT_OSS, write_mxfp4
from support.oracle import largest_error
from support.scaled_weights import (
    DEEPSEEK_FP8,
    DEEPSEEK_MXFP4,
    PROJECTIONS,
    QWEN_FP8,
    ROUTED_EXPERTS,
    fp8_config,
    mxfp4_style,
    write_scaled,
)
from support.tiny import write_tiny_llama
from surefoot import LLM
from surefoot.backends.devices import open_backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.checksums import whole_checksums
from surefoot.distributed.sharding import Ranks
from surefoot.models.loader import ModelSource, Placement
from surefoot.models.registry import ARCHITECTURES
from surefoot.tokenizer.tokenizer import Tokenizer

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MOE, STACKS = "Qwen3MoeForCausalLM", r"experts\.(gate_up|down)_proj$"
IO = Path("/proc/thread-self/io")
counts_bytes = pytest.mark.skipif(not IO.exists(), reason="needs procfs")


@pytest.fixture(scope="module")
def backend():
    with closing(open_backend("auto", 1)) as backend:
        yield backend


def load(model, backend, rank=0, size=1):
    """Returns the source, and the bytes that the system says were read past the files' headers."""

    def bytes_read(action):
        before = int(IO.read_text().split()[1])
        action()
        return int(IO.read_text().split()[1]) - before

    def only_open():
        with source.weights():
            pass

    source = ModelSource(Checkpoint.open(str(model)), "auto")
    ranks = type("Rank", (Ranks,), {"tp_rank": rank, "size": size})()
    source.weight_bytes  # noqa: B018  Whatever is imported on first use is imported now.
    return source, bytes_read(lambda: source.load(Placement(backend, ranks, 8), "torch")) - bytes_read(only_open)


def assert_is_read_once(model, backend):
    tensors = load_file(model / "model.safetensors")
    whole, read = load(model, backend)
    size = sum(tensor.nbytes for name, tensor in tensors.items() if "vis" not in whole.weights_mapper(name))
    assert 0.9 * size < read < 1.02 * size
    halves = [load(model, backend, rank, 2) for rank in range(2)]
    for source, read in halves:
        assert read < 1.02 * sum(piece[2] for piece in source.pieces_read())
        share = sum(piece[2] for piece in source.pieces_read() if ".experts." in piece[0] and "scale" not in piece[0])
        assert share <= 0.7 * sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)
    pieces = set.union(*(source.checkpoint.tensor_checksums for source, _ in halves))
    assert whole_checksums(pieces) == whole_checksums(whole.checkpoint.tensor_checksums)


@counts_bytes
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_byte_is_read_once_and_a_rank_reads_its_share(architecture, backend, tmp_path):
    model = tiny_family(architecture)
    if architecture == GPT_OSS:  # Its floats are stored transposed, so a rank's share of them is no range of bytes.
        model, _ = write_mxfp4(model, tmp_path)
    assert_is_read_once(model, backend)


@counts_bytes
def test_so_are_stacked_and_scaled_weights(tmp_path, backend):
    stacked = write_family(tmp_path / "stacked", MOE, stacked=True, moe_intermediate_size=32)
    assert_is_read_once(stacked, backend)
    formats = {
        "stacked FP8": (stacked, {f"{STACKS}|{PROJECTIONS}": QWEN_FP8}),
        "stacked MXFP4": (stacked, {STACKS: mxfp4_style("weight_scale_inv")}),
        "one by one": (tiny_family(MOE), {ROUTED_EXPERTS: DEEPSEEK_MXFP4, PROJECTIONS: DEEPSEEK_FP8}),
    }
    for name, (model, styles) in formats.items():
        assert_is_read_once(write_scaled(model, tmp_path / name, styles, fp8_config())[0], backend)


@counts_bytes
def test_another_nodes_pieces_are_compared_with_these_files(folder, backend):
    pieces = [list(piece) for piece in load(folder, backend, 1, 2)[0].pieces_read()]
    name, file = "model.layers.1.mlp.up_proj.weight", folder / "model.safetensors"
    tensors = load_file(file)
    one_row = torch.cat([tensors[name][:-1], -tensors[name][-1:]])
    changes = (tensors[name], None), (one_row, name), (tensors[name].half(), name), (tensors[name][:8], name)
    for tensor, expected in changes:
        save_file(tensors | {name: tensor}, file)
        source = ModelSource(Checkpoint.open(str(folder)), "auto")
        assert source.first_differing(pieces) == expected
        assert not source.pieces_read()


def test_the_check_of_headers_takes_few_calls_for_each_expert(tmp_path):
    def calls(experts):
        model = write_family(tmp_path / str(experts), "KimiLinearForCausalLM", num_experts=experts)
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            assert ModelSource(Checkpoint.open(str(model)), "auto").weight_bytes
        finally:
            sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    _, few, more, most = map(calls, (4, 10, 50, 250))
    per_tensor = [(more - few) / (3 * 40), (most - more) / (3 * 200)]
    assert per_tensor[1] < 1.05 * per_tensor[0] < 60


def test_an_adapter_in_the_models_folder_is_said_to_be_unused(folder, caplog):
    ModelSource(Checkpoint.open(str(write_adapter(folder, folder))), "auto")
    assert "also holds a LoRA adapter" in caplog.text


def write_tied(folder, change):
    """`change` is given the tensors."""
    tensors = load_file(file := write_tiny_llama(folder, tie_word_embeddings=True) / "model.safetensors")
    change(tensors)
    save_file(tensors, file, {"format": "pt"})
    return folder


def store_a_head_that_differs_in_its_last_rows(tensors):
    tensors[HEAD] = torch.cat([tensors[EMBEDDINGS][:-30], -3 * tensors[EMBEDDINGS][-30:]])


def facts(model, **flags):
    with engine_for(model, enforce_eager=True, max_num_seqs=2, **flags) as engine:
        return engine.info.fingerprint, engine.info.weights_digest, play(engine, crowd(2))


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path, edit, folder, backend, caplog):
    model = write_tied(tmp_path / "tied", store_a_head_that_differs_in_its_last_rows)
    assert largest_error(model, prompt_len=20, enforce_eager=True) < 1e-4
    assert "its lm_head.weight differs" in caplog.text
    (folder / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes())
    assert facts(model, quantization="int8") == facts(folder, quantization="int8")
    source = ModelSource(Checkpoint.open(str(model)), "auto")
    source.load(Placement(backend, Ranks(), 8), "torch")
    assert source.weight_bytes == ModelSource(Checkpoint.open(str(folder)), "auto").weight_bytes


@pytest.mark.cpu_backend
def test_ranks_agree_on_a_head_that_differs_in_the_share_of_one(tmp_path):
    model = write_tied(tmp_path / "tied", store_a_head_that_differs_in_its_last_rows)
    prompts = [(*prompt, write_adapter(tmp_path / "adapter", model, modules=("lm_head",))) for prompt in crowd(2)]
    with engine_for(model, enforce_eager=True, tensor_parallel_size=2, enable_lora=True, max_num_seqs=2) as engine:
        assert play(engine, prompts) == reference(model, prompts, enable_lora=True)
        assert engine.info.fingerprint == facts(model)[0]


def test_a_tied_table_is_held_once_however_it_is_stored(tmp_path, backend):
    plain = write_tied(tmp_path / "plain", len)
    twice = write_tied(tmp_path / "twice", lambda tensors: tensors.update({HEAD: tensors[EMBEDDINGS].clone()}))
    as_head = write_tied(tmp_path / "head", lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDINGS)}))
    assert facts(twice) == facts(plain)
    assert facts(as_head)[-1] == facts(plain)[-1]
    for model in (twice, as_head):
        decoder = ModelSource(Checkpoint.open(str(model)), "auto").load(Placement(backend, Ranks(), 8), "torch")
        assert decoder.lm_head.vocabulary is decoder.embed_tokens.vocabulary


@pytest.mark.parametrize("kind", ["pipe", "folder"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_not_regular_is_refused_at_once(folder, refused, name, kind):
    (folder / name).unlink()
    (os.mkfifo if kind == "pipe" else os.mkdir)(folder / name)
    with refused(f"{name} is a pipe, a device or a folder"):
        LLM(folder)


def test_a_template_that_the_user_names_may_be_a_pipe(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "template")
    threading.Thread(target=pipe.write_text, args=("{{ messages[0].content }}",), daemon=True).start()
    expected = Tokenizer.open(str(folder), None, "{{ messages[0].content }}").digests
    assert Tokenizer.open(str(folder), None, str(pipe)).digests == expected

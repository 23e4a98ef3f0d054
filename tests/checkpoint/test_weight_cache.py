"""Weights from the user's cache folder are those that packing would give, or they are not used."""

import logging
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import scaled_weights as scaled
from support.families import write_family
from support.gguf_models import write_mixed
from support.integer_weights import AWQ_CONFIG, awq_style
from support.tiny import write_tiny_llama
from surefoot import LLM, ConfigError, SamplingParams
from surefoot.backends.cpu import weight_files
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.checkpoint import weight_cache
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.files import locate
from surefoot.distributed.sharding import Ranks
from surefoot.host import cache_folder
from surefoot.host.cache_folder import CacheFolder
from surefoot.models.loader import ModelSource, Placement
from surefoot.models.registry import open_checkpoint

pytestmark = pytest.mark.cpu_backend

TOOK, KEPT = "took the packed weights", "weight cache: kept"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SUREFOOT_CACHE_GIB")
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "SETTLED_SECONDS", -1)
    monkeypatch.setattr(weight_cache, "_CHUNK_BYTES", 16 << 10)
    monkeypatch.setattr(cache_folder, "SPARE_DISK_BYTES", 0)
    caplog.set_level(logging.INFO, "surefoot")
    return tmp_path / "cache" / "weights"


def tensors_in(value, seen):
    if isinstance(value, torch.Tensor):
        yield value.dtype, value.shape, value.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif id(value) not in seen and not isinstance(value, type | CpuBackend):
        seen[id(value)] = value
        parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        for part in value.values() if isinstance(value, dict) else parts:
            yield from tensors_in(part, seen)


def load(model, dtype="auto", quantization="none", ranks=None):
    """Every tensor of the model, and what its fingerprint is made of."""
    source = ModelSource(open_checkpoint(locate(str(model), None)), dtype, quantization)
    with closing(CpuBackend(threads=2)) as backend:
        decoder = source.load(Placement(backend, ranks or Ranks(), 64), "native")
        return list(tensors_in(decoder, {})), source.checkpoint.tensor_checksums, source.config


def without_cache(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUREFOOT_CACHE_GIB", "0")
        return load(model, **options)


def test_the_second_start_packs_nothing_and_gives_the_same_bits(tiny, folder, monkeypatch, caplog):
    def start():
        with LLM(tiny, quantization="int4", max_num_seqs=2, max_num_batched_tokens=16) as llm:
            (reply,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8, logprobs=2))[0].outputs
            return reply.token_ids, reply.logprobs, llm._engine.info.fingerprint

    first = start()
    assert KEPT in caplog.text and TOOK not in caplog.text
    monkeypatch.delattr(CpuBackend, "pack_stack")
    assert start() == first
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


# Those that read their matrices in ways of their own.
@pytest.mark.parametrize(
    "architecture",
    [
        *("DeepseekV4ForCausalLM", "InklingForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"),
        *("GptOssForCausalLM", "Gemma4ForCausalLM"),
    ],
)
def test_a_family_gets_every_tensor_back(architecture, tmp_path, caplog):
    model = write_family(tmp_path / "model", architecture, dtype=torch.bfloat16)
    assert load(model, quantization="int8") == load(model, quantization="int8")
    assert TOOK in caplog.text


@pytest.mark.parametrize(
    ("style", "config"), [(scaled.QWEN_FP8, scaled.fp8_config()), (awq_style(), AWQ_CONFIG)], ids=["FP8", "AWQ"]
)
def test_so_do_weights_that_are_stored_quantized(style, config, tiny, tmp_path, caplog):
    model, _ = scaled.write_scaled(tiny, tmp_path, {scaled.PROJECTIONS: style}, config)
    assert load(model) == load(model)
    assert TOOK in caplog.text


def test_so_does_a_gguf_file_of_every_type(tmp_path, caplog):
    model, _ = write_mixed(tmp_path)
    assert load(model) == load(model)
    assert TOOK in caplog.text


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_as_it_was_the_first_time(factor, tmp_path, caplog):
    model = write_tiny_llama(tmp_path / "model", tie_word_embeddings=True)
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, model / "model.safetensors")
    first = load(model)
    assert load(model) == first and TOOK in caplog.text
    assert first[-1].tie_word_embeddings == (factor == 1)


@pytest.mark.parametrize(
    ("change", "mapped_chunks"),
    [
        ({}, 0),  # None is large enough for a huge page.
        ({"_LEAST_HUGE_SHARE": 0}, 4),
        ({"_chunks_in_small_pages": lambda *_: [1 << 16, 3 << 16]}, 2),
        ({"_MADV_POPULATE_READ": 9999}, 0),
    ],
    ids=["small pages", "huge pages", "both", "an older kernel"],
)
def test_only_what_lies_in_huge_pages_stays_mapped(change, mapped_chunks, tmp_path, monkeypatch):
    for name, value in {"_CHUNK_BYTES": 1 << 16, **change}.items():
        monkeypatch.setattr(weight_files, name, value)
    (path := tmp_path / "bytes").write_bytes(content := os.urandom(5 << 16))
    with path.open("rb") as file:
        data = weight_files.CpuWeightFiles("portable", 2).load(file, size := (4 << 16) - 100)
    assert data.numpy().tobytes() == content[:size]
    spans = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    assert sum(int(end, 16) - int(start, 16) for start, end in spans) == mapped_chunks << 16


def test_each_format_and_rank_has_its_own(tiny, folder):
    class Rank(Ranks):
        def __init__(self, tp_rank):
            self.tp_rank, self.size = tp_rank, 2

    kinds = [{}, {"dtype": "float16"}, {"quantization": "int8"}, {"ranks": Rank(0)}, {"ranks": Rank(1)}]
    packed = [load(tiny, **kind) for kind in kinds]
    assert [load(tiny, **kind) for kind in kinds] == packed
    assert len(list(folder.glob("*.weights"))) == len(kinds)


def test_a_copy_shares_them_and_one_changed_bit_does_not(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(weight_cache, "_SAMPLES", 1)  # So that only the file's times can tell.
    original = load(tiny)
    model = shutil.copytree(tiny, tmp_path / "copy")
    assert load(model) == original and TOOK in caplog.text
    caplog.clear()
    times = (file := model / "model.safetensors").stat()
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, times.st_size // 2)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ 1]), times.st_size // 2)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(model) == without_cache(model) != original
    assert TOOK not in caplog.text


def test_a_checkpoint_that_changes_while_it_loads_is_not_kept(tmp_path, folder, monkeypatch, caplog):
    model, other = (write_tiny_llama(tmp_path / f"model {seed}", seed=seed) for seed in (0, 1))
    weights = Checkpoint.weights

    def replaced_first(*arguments):
        shutil.copy(other / "model.safetensors", model)
        return weights(*arguments)

    monkeypatch.setattr(Checkpoint, "weights", replaced_first)
    load(model)
    assert "changed while it loaded" in caplog.text and not list(folder.glob("*.weights"))


def test_other_code_packs_anew(tiny, monkeypatch, caplog):
    load(tiny)
    monkeypatch.setattr(weight_cache, "_code_checksums", lambda _: [1])
    load(tiny)
    assert TOOK not in caplog.text


DAMAGE = {
    "empty": lambda data: b"",
    "cut off": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "a bit of the weights": lambda data: data[:70_000] + bytes([data[70_000] ^ 1]) + data[70_001:],
    "a bit of the index": lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
    "bytes put before": lambda data: bytes(64) + data,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_made_again(damage, tiny, folder, caplog):
    first = load(tiny)
    (file,) = folder.glob("*.weights")
    file.write_bytes(DAMAGE[damage](whole := file.read_bytes()))
    assert load(tiny) == first
    assert "is damaged" in caplog.text and TOOK not in caplog.text and file.read_bytes() == whole


def test_a_damaged_note_of_a_digest_is_made_again(tiny, folder, caplog):
    first = load(tiny)
    (note,) = folder.glob("*.digest")
    note.write_bytes(b"\xff" + (whole := note.read_bytes())[1:])
    assert load(tiny) == first and TOOK in caplog.text and note.read_bytes() == whole


def test_starts_at_once_leave_one_whole_file(tiny, folder, caplog):
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(load, [tiny] * 3))
    assert loaded == [load(tiny)] * 3 and "damaged" not in caplog.text
    assert sorted(path.suffix or path.name for path in folder.iterdir()) == [".digest", ".weights", "lock"]


def shared(folder, monkeypatch):
    folder.mkdir(parents=True)
    folder.chmod(0o777)


def homeless(folder, monkeypatch):
    monkeypatch.delenv("SUREFOOT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "~nobody-of-this-name")


def filling_up(folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "_open_privately", lambda _, flags: os.open("/dev/full", os.O_WRONLY))


OBSTACLES = {
    "Other users can write": shared,
    "no cache folder": homeless,
    "No space left": filling_up,
    "Not a directory": lambda folder, _: folder.parent.touch(),
    "of the disk would stay free": lambda _, patch: patch.setattr(cache_folder, "SPARE_DISK_BYTES", 1 << 60),
    "is over SUREFOOT_CACHE_GIB": lambda _, patch: patch.setenv("SUREFOOT_CACHE_GIB", "0.00001"),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_start_goes_on_without_the_cache_and_says_why(reason, tiny, folder, monkeypatch, caplog):
    OBSTACLES[reason](folder, monkeypatch)
    assert load(tiny) == without_cache(tiny)
    assert reason in caplog.text and not list(folder.parents[1].rglob("*.weights"))


def test_it_can_be_turned_off(tiny, folder, monkeypatch):
    without_cache(tiny)
    assert not folder.parent.exists()
    monkeypatch.setenv("SUREFOOT_CACHE_GIB", "off")
    with pytest.raises(ConfigError, match="SUREFOOT_CACHE_GIB must be a number of GiB"):
        load(tiny)


def test_the_least_recently_used_that_is_not_in_use_makes_room(folder):
    cache = CacheFolder("weights", limit=300)

    def put(letter, size=100):
        with cache.writing(name := f"{letter * 64}.weights", size) as file:
            file.write(bytes(size))
        os.utime(folder / name, (0, ord(letter)))
        return "".join(sorted(path.name[0] for path in folder.glob("*.weights")))

    (folder / "notes.txt").write_bytes(bytes(1000))
    (folder / "partial").write_bytes(bytes(1000))
    assert [put("a"), put("b"), put("c")] == ["a", "ab", "abc"]
    cache.open(f"{'a' * 64}.weights").close()
    assert put("d") == "acd"
    with cache.open(name := f"{'c' * 64}.weights"):
        os.utime(folder / name, (0, 0))
        assert put("e") == "ace"
        with pytest.raises(OSError, match="no room beside the files in use"):
            put("f", 201)
        assert put("f", 200) == "cf"
    assert (folder / "notes.txt").exists() and not (folder / "partial").exists()

"""After an update an engine has the bits and the fingerprint of a fresh load. After a refusal it has its old ones."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from pins.test_bits import CASES, write_case
from safetensors.torch import save_file

from support.audio import saying, sound
from support.engines import FIXED_DRAFTS, REFERENCE, params, random_ids
from support.families import TINY, tiny_family
from support.images import noise, showing
from support.tiny import write_tiny_llama
from support.updates import Trainer, free_port, meanwhile, tensors_of, trained, update_info
from surefoot import LLM, EngineError, LoRARequest, RequestError
from surefoot.checkpoint import weight_cache
from surefoot.frontend.weights import staging
from surefoot.host import cache_folder

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "cudagraph_capture_sizes": [4, 64]}
NORM = "model.norm.weight"


def probe(llm, adapter=None, audio=False, images=False):
    prompts, lora = [random_ids(50), random_ids(19)], adapter and LoRARequest("adapter", 1, adapter)
    results = llm.generate(prompts, [params(0, prompt_logprobs=1), params(1)], lora_request=lora)
    if audio:
        results += llm.chat(saying(sound(1), "What is it?"), params())
    if images:
        results += llm.chat(showing(noise(24, 18), "What is it?"), params())
    return llm._engine.weights.fingerprint, [(each.outputs, each.prompt_logprobs) for each in results]


def fresh(model, adapter=None, audio=False, images=False, **flags):
    with LLM(model, **REFERENCE, **flags) as llm:
        return probe(llm, adapter, audio, images)


@pytest.fixture(scope="module")
def newer(tiny, tmp_path_factory):
    return trained(tiny, tmp_path_factory.mktemp("newer"))


@pytest.fixture(scope="module")
def wanted(tiny, newer):
    return {"old": fresh(tiny), "new": fresh(newer)}


@pytest.fixture
def llm(tiny):
    with LLM(tiny, **SMALL) as llm:
        yield llm


MODELS = {name: {"architecture": name} for name in TINY} | CASES


@pytest.mark.parametrize("case", [case for case in MODELS if case not in ("GGUF", "long", "YaRN")])
def test_every_family_and_format(case, tmp_path):
    flags = write_case(tmp_path, **MODELS[case])
    model, use = Path(flags.pop("model")), {name: flags.pop(name, None) for name in ("adapter", "audio", "images")}
    flags["enable_lora"], newer = bool(use["adapter"]), trained(model, tmp_path / "newer")
    with LLM(model, **SMALL, **flags) as llm:
        before = probe(llm, **use)  # Which fills the prefix cache.
        llm.update_weights(newer)
        assert probe(llm, **use) == fresh(newer, **use, **flags)
        assert probe(llm, **use)[1] != before[1]
        llm.update_weights(tensors_of(model))
        assert probe(llm, **use) == before
        assert llm.graph_report()["runners"]["target"]["steps"]["eager"] == 0


def test_in_pieces_and_with_versions(llm, newer, tiny, wanted, monkeypatch):
    monkeypatch.setattr(staging, "_HEADER_BYTES", 16 * staging.MOST_NAME_LENGTH + 512)  # So it takes several files.
    assert llm.get_weight_version() == "default"
    llm.start_weight_update()
    for name, tensor in tensors_of(newer).items():
        llm.update_weights([(name, torch.nn.Parameter(tensor.t().contiguous().t()))])
    assert probe(llm) == wanted["old"]
    llm.finish_weight_update("step 7")
    assert probe(llm) == wanted["new"]
    (result,) = llm.generate([5, 6], params(max_tokens=3))
    assert result.outputs[0].weight_versions == [("step 7", 0, 3)]
    assert llm.collective_rpc("reload_weights") == [None]
    assert (probe(llm), llm.get_weight_version()) == (wanted["old"], "2")
    llm.update_weight_version("mine")
    assert llm.get_weight_version() == "mine"


def test_a_trainers_model_with_a_tied_head_and_wider_floats(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = write_tiny_llama(tmp_path / "tied", dtype=torch.bfloat16, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data *= 1.2345
    model.save_pretrained(saved := shutil.copytree(folder, tmp_path / "saved"))
    with LLM(folder, dtype="bfloat16", quantization="int8", **SMALL) as llm:
        for weights in (model.state_dict(), model.named_parameters(), saved):
            llm.update_weights(weights)
            assert probe(llm) == fresh(saved, dtype="bfloat16", quantization="int8")
            llm.update_weights(folder)
        with pytest.raises(RequestError, match="whether its head is tied"):
            llm.update_weights(model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1})
        assert probe(llm) == fresh(folder, quantization="int8")


def test_weights_from_the_weight_cache_leave_it_whole(tiny, newer, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "surefoot")
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SUREFOOT_CACHE_GIB", "1")
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "SETTLED_SECONDS", -1)
    monkeypatch.setattr(cache_folder, "SPARE_DISK_BYTES", 0)
    old = fresh(tiny, quantization="int8")
    with LLM(tiny, quantization="int8", **SMALL) as llm:
        assert "took the packed weights" in caplog.text
        llm.update_weights(newer)
        assert probe(llm) == fresh(newer, quantization="int8")
    assert fresh(tiny, quantization="int8") == old


def test_a_start_with_dummy_weights(tiny, newer, wanted):
    with LLM(tiny, load_format="dummy", **SMALL) as llm:
        llm.update_weights(tensors_of(newer))
        assert probe(llm) == wanted["new"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_rank_and_a_self_drafter_follow(tiny, newer, wanted, ranks):
    drafter = {"model": str(tiny), "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with LLM(tiny, speculative_config=drafter, tensor_parallel_size=ranks, **SMALL) as llm:
        with pytest.raises(RequestError, match=NORM):
            llm.update_weights({name: tensor for name, tensor in tensors_of(newer).items() if name != NORM})
        llm.update_weights(tensors_of(newer))
        assert probe(llm) == wanted["new"]
        acceptance = llm._engine.stats().acceptance
        assert acceptance.accepted_tokens == acceptance.draft_tokens > 0


def changed(**changes):
    def change(tensors):
        return {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}

    return change


BAD = {
    "a wrong name": (changed(**{"model.nrom.weight": torch.ones(4, dtype=torch.bfloat16)}), "model.nrom.weight"),
    "a missing tensor": (changed(**{NORM: None}), NORM),
    "a wrong shape": (changed(**{"lm_head.weight": torch.ones(3, 5, dtype=torch.bfloat16)}), "lm_head.weight"),
    "integers": (lambda own: own | {NORM: own[NORM].int()}, NORM),
    "doubles": (lambda own: own | {NORM: own[NORM].double()}, f"dtype of {NORM}"),
    "other floats": (lambda own: {name: each.float() for name, each in own.items()}, "start it with dtype bfloat16"),
    "a name twice": (lambda own: [*own.items(), (NORM, own[NORM])], "twice"),
    "no tensor": (changed(**{NORM: [1.0]}), "must be a tensor"),
    "no data": (changed(**{NORM: torch.ones(4, device="meta")}), "without data"),
    "no pairs": (lambda own: list(own.values())[:1], "pairs"),
    "nothing": (lambda own: [], "no tensors"),
    "no folder": (lambda own: "/no/such/folder", "There is no folder"),
    "no group": (lambda own: {"update_info": update_info(own)}, "init_weight_transfer_engine"),
}


def test_bad_weights_change_nothing(llm, newer, wanted, tmp_path):
    for case, (change, message) in BAD.items():
        with pytest.raises(RequestError, match=message):
            llm.update_weights(change(tensors_of(newer)))
        assert (probe(llm), llm.get_weight_version()) == (wanted["old"], "default"), case

    def dies_halfway():
        yield from list(tensors_of(newer).items())[:5]
        raise KeyboardInterrupt

    llm.start_weight_update()
    with suppress(KeyboardInterrupt):
        llm.update_weights(dies_halfway())
    with pytest.raises(RequestError, match="No update is open"):
        llm.finish_weight_update()
    with pytest.raises(RequestError, match="reload_weights"):
        llm.collective_rpc("close")
    assert probe(llm) == wanted["old"]


def test_bad_folders_change_nothing(llm, newer, wanted, tmp_path):
    folder = shutil.copytree(newer, tmp_path / "bad")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(RequestError, match="Restart the engine"):
        llm.update_weights(folder)
    (folder / "config.json").unlink()
    os.truncate(file := folder / "model.safetensors", file.stat().st_size - 2)
    with pytest.raises(RequestError, match="cut off"):
        llm.update_weights(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(RequestError, match="pickles"):
        llm.update_weights(folder)
    assert probe(llm) == wanted["old"]
    save_file(tensors_of(newer), file)
    llm.update_weights(folder)
    assert probe(llm) == wanted["new"]


def test_a_number_that_graphs_hold_cannot_change():
    tensors = tensors_of(model := tiny_family("Gemma4ForCausalLM"))
    name = next(name for name in tensors if name.endswith("layer_scalar"))
    with LLM(model, **SMALL) as llm, pytest.raises(RequestError, match="layer_scalar"):
        llm.update_weights(tensors | {name: tensors[name] * 2})


def test_no_answer_comes_from_half_an_update(llm, newer, monkeypatch):
    backend, written = llm._engine.core.runner.backend, []

    def repack(*arguments, real=backend.repack):
        if len(written) == 3:
            raise OSError("a planted fault")
        written.append(real(*arguments))

    monkeypatch.setattr(backend, "repack", repack)
    for call in (lambda: llm.update_weights(newer), lambda: probe(llm)):
        with pytest.raises(EngineError, match="failed halfway"):
            call()


def test_an_engine_frees_its_weights_without_the_collector(tiny, newer):
    gc.disable()
    try:
        with LLM(tiny, speculative_config={"quantization": "int8"}, **SMALL) as llm:
            llm.update_weights(newer)
            builds = llm._engine.core._weight_updater._builds.values()
            matrices = [weakref.ref(build.packer.weights[-1].data) for build in builds]
        del llm, builds
        assert [each() is None for each in matrices] == [True, True]
    finally:
        gc.enable()


def test_files_that_other_nodes_read_have_names(newer, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    staged, tensors = staging.StagedWeights(is_shared=True), tensors_of(newer)
    for pair in tensors.items():
        staged.add(*pair)
    assert staged.finish().paths == tuple(map(bytes, tmp_path.iterdir()))
    torch.testing.assert_close(tensors_of(tmp_path), tensors, rtol=0, atol=0)
    staged.close()
    assert list(tmp_path.iterdir()) == []


def test_updates_leave_no_file_open(llm, newer):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for _ in range(3):
        llm.update_weights(tensors_of(newer))
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


@pytest.mark.cpu_backend
class TestBroadcasts:
    def trainer(self, llm, **more):
        return Trainer(lambda info: llm.init_weight_transfer_engine({"init_info": info}), **more)

    def update(self, llm, tensors, send):
        meanwhile(lambda: llm.update_weights({"update_info": update_info(tensors)}), send)

    def test_packed(self, llm, newer, wanted):
        trainer, tensors = self.trainer(llm, packed=True, packed_buffer_size_bytes=30_000), tensors_of(newer)
        buffers = [torch.empty(0, dtype=torch.uint8)]
        for tensor in tensors.values():
            buffers += [buffers[0][:0]] * (len(buffers[-1]) > 30_000)
            buffers[-1] = torch.cat([buffers[-1], tensor.view(-1).view(torch.uint8)])
        assert 1 < len(buffers) < len(tensors)
        self.update(llm, tensors, lambda: trainer.send(buffers))
        assert probe(llm) == wanted["new"]

    @pytest.mark.parametrize("fault", ["dies", "sends too little", "sends too much"])
    def test_a_sender_that(self, llm, newer, wanted, fault):
        trainer, tensors = self.trainer(llm), tensors_of(newer)
        first, second, *_ = tensors.values()

        def send():
            trainer.send([first])
            with suppress(RuntimeError):
                if fault != "dies":
                    trainer.send([second.view(-1)[:-8] if fault == "sends too little" else second.view(-1).repeat(2)])
            trainer.die()

        with pytest.raises(RequestError, match="fewer bytes" if fault == "sends too little" else "did not arrive"):
            self.update(llm, tensors, send)
        assert probe(llm) == wanted["old"]
        trainer = self.trainer(llm)
        self.update(llm, tensors, lambda: trainer.send(tensors.values()))
        assert probe(llm) == wanted["new"]

    def test_from_torchs_default_group(self, llm, newer, wanted):
        port, tensors = free_port(), tensors_of(newer)
        program = f"""
import torch.distributed as dist, safetensors.torch
dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{port}", rank=0, world_size=2)
for tensor in safetensors.torch.load_file({str(newer / "model.safetensors")!r}).values():
    dist.broadcast(tensor, 0)
input()
"""
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as trainer:
            llm.init_weight_transfer_engine({"init_info": info})
            llm.update_weights({"update_info": update_info(tensors)})
            trainer.communicate(b"\n")
        assert probe(llm) == wanted["new"]

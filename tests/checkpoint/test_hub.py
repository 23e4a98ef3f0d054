"""Downloads through the real hub client, from a stand-in for the hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save_file

from support.families import tiny_family
from support.families.dense import MINISTRAL, write_consolidated
from support.gguf_bytes import F32, LLAMA, LLAMA_TENSORS, Q2_K, write, write_splits
from support.tiny import write_tiny_llama
from surefoot import LLM, ConfigError
from surefoot.backends.cuda.device import TritonDevice
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.files import locate
from surefoot.checkpoint.gguf.file import GgufFile
from surefoot.config.options import EngineOptions
from surefoot.distributed.sharding import Ranks
from surefoot.engine.startup import Sources, start_rank
from surefoot.models.loader import ModelSource, Placement
from surefoot.models.registry import ARCHITECTURES, open_checkpoint
from surefoot.tokenizer.tokenizer import Tokenizer

NAME = "owner/tiny"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        is_listing = parts[:2] == ["api", "models"]
        parts = parts[2:] if is_listing else parts
        hub.requests.append(self.path)
        if NAME in self.path:  # The library also makes a request of its own.
            hub.tokens.add(self.headers["Authorization"])
        kind = "listing" if is_listing else "header" if self.headers["Range"] else self.command
        if statuses := hub.faults.get(kind):
            if (status := statuses.pop()) == "stall":
                return hub.resume.wait(5)
            return self.reply(status, {})
        if parts[:2] == ["owner", "gated"]:
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if parts[:2] != NAME.split("/"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.main if parts[3:4] in ([], ["main"]) else parts[3]
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        if is_listing and parts[2] == "tree":
            entries = [{"type": "file", "path": path.name, "size": 1, "oid": "0"} for path in folder.iterdir()]
            return self.reply(200, {}, json.dumps(entries).encode())
        if is_listing:
            siblings = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            return self.reply(200, {}, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if not (folder / (file := "/".join(parts[4:]))).exists():
            return self.reply(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = (folder / file).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            return self.reply(206, headers, data[first : last + 1])
        if self.command == "GET":
            hub.downloads.append(file)
        return self.reply(200, headers, data)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_tiny_llama(tmp_path / "first", dtype=torch.bfloat16, shard_bytes=150_000)
    for unwanted in ("pytorch_model.bin", "modeling.py", "model.onnx", "consolidated.safetensors"):
        (folder / unwanted).write_text("unwanted")
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.main, server.commits, server.requests, server.downloads = "a" * 40, {"a" * 40: folder}, [], []
        server.faults, server.waits, server.resume = {}, [], threading.Event()
        server.tokens = set()
        server.is_mirror = False  # One whose 404 says neither what is missing nor in which commit.
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.resume.set()
        server.shutdown()


def load_everything(model=NAME):
    checkpoint = ModelSource(Checkpoint.open(model), "auto").checkpoint
    with checkpoint.weights() as weights:
        norm = weights.read("model.norm.weight", (64,))
    return norm.tolist(), checkpoint.stored_dtype(), Tokenizer.open(model).encode("a b")


def test_weights_are_measured_before_they_are_downloaded(hub):
    remote, local = Checkpoint.open(NAME), Checkpoint.open(str(hub.commits[hub.main]))
    assert ModelSource(remote, "auto").weight_bytes == ModelSource(local, "auto").weight_bytes
    assert remote.stored_dtype() == torch.bfloat16
    assert hub.downloads == ["config.json", "generation_config.json", "model.safetensors.index.json"]


def test_a_model_of_only_mistrals_files_opens_again_without_a_request(hub, tmp_path):
    def weight_bytes():
        return ModelSource(Checkpoint.open(NAME), "auto").weight_bytes

    (folder := tmp_path / "own").mkdir()
    hub.commits[hub.main] = write_consolidated(folder, tiny_family(MINISTRAL), MINISTRAL)
    size = weight_bytes()
    assert hub.downloads == ["params.json"]
    with Checkpoint.open(NAME).weights():
        hub.requests.clear()
    assert weight_bytes() == size and hub.requests == []


def publish(hub, folder, architecture, **fields):
    hub.commits[hub.main] = shutil.copytree(tiny_family(architecture), folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(fields)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "model.safetensors"


@pytest.mark.parametrize("architecture", {family: name for name, family in ARCHITECTURES.items()}.values())
def test_a_missing_extra_or_misshapen_tensor_is_named_before_the_download(hub, tmp_path, refused, architecture):
    tensors = load_file(file := publish(hub, tmp_path / "model", architecture))
    matrices = (name for name, each in tensors.items() if each.dim() == 2 and not re.search("tower|vision", name))
    name = max(name for name in matrices if "layers.1." in name)
    faults = {
        r"has no tensor \S*layers\.1\.": {each: tensor for each, tensor in tensors.items() if each != name},
        "does not use: .*surplus": tensors | {f"{name}.surplus": torch.ones(2)},
        r"layers\.1\.\S* has shape": tensors | {name: tensors[name].repeat(2, 2)},
    }
    for message, stored in faults.items():
        save_file(stored, file)
        with refused(message):
            LLM(NAME, skip_tokenizer_init=True)
    assert file.name not in hub.downloads


def test_so_is_an_option_that_is_not_implemented(hub, tmp_path, refused):
    file = publish(hub, tmp_path / "model", "DeepseekV3ForCausalLM", scoring_func="softmax")
    with refused("scoring_func is "):
        LLM(NAME)
    assert not any(file.name in request for request in hub.requests)


def test_so_is_a_layer_with_fewer_heads_than_there_are_ranks(hub, tmp_path):
    file = publish(hub, tmp_path / "model", "DeepseekV4ForCausalLM")
    ranks = type("Rank", (Ranks,), {"size": 4})()
    with pytest.raises(ConfigError, match="tensor_parallel_size is 4, but o_groups"):
        ModelSource(Checkpoint.open(NAME), "auto").load(Placement(None, ranks, 8), "torch")
    assert file.name not in hub.downloads


@pytest.mark.parametrize(
    ("architecture", "hint"),
    [
        ("DeepseekV32ForCausalLM", " The nearest that is supported is DeepseekV3ForCausalLM."),
        ("Qwen3ForSequenceClassification", " The nearest that is supported is Qwen3ForCausalLM."),
        ("LLaMAForCausalLM", " The nearest that is supported is LlamaForCausalLM."),
        ("BertModel", ""),
    ],
)
def test_an_unknown_architecture_is_named_before_all_else_that_is_wrong(hub, refused, architecture, hint):
    folder = hub.commits[hub.main]
    for path in folder.iterdir():
        path.write_text("damaged")
    fields = {"dtype": "int3", "quantization_config": {"quant_method": "hqq"}, "auto_map": {"AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": [architecture], "eos_token_id": "x"}))
    with refused(f"architecture '{architecture}', which is not supported.{hint} Use a model of .*LlamaForCausalLM"):
        LLM(NAME, quantization="fp8", tensor_parallel_size=2)
    assert hub.downloads == ["config.json"]


def test_only_needed_files_are_downloaded(hub, capsys):
    folder = hub.commits[hub.main]
    assert load_everything() == load_everything(str(folder))
    assert sorted(hub.downloads) == sorted(path.name for path in folder.iterdir() if path.read_bytes() != b"unwanted")
    output = capsys.readouterr()
    assert output.out == ""
    assert "model-00001-of-00002.safetensors" in output.err


@pytest.mark.parametrize("is_mirror", [False, True])
def test_cached_model_needs_no_request_and_prints_nothing(hub, capsys, is_mirror):
    hub.is_mirror = is_mirror
    first = load_everything()
    hub.requests.clear()
    capsys.readouterr()
    assert load_everything() == first
    assert hub.requests == []
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_model_that_hf_download_cached_needs_no_request(hub):
    snapshot_download(NAME)
    hub.requests.clear()
    assert load_everything() == load_everything(str(hub.commits[hub.main]))
    assert hub.requests == []


@pytest.mark.parametrize(
    "file", ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
)
def test_offline_a_file_that_may_exist_is_not_taken_for_absent(hub, monkeypatch, refused, tmp_path, file):
    expected = load_everything()
    (known,) = (tmp_path / "cache").glob(f"*/*/{hub.main}/{file}")
    known.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused(f"The cache has no {file} of owner/tiny, and no note.*give the folder .*snapshots"):
        load_everything()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_everything() == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_everything() == expected


def test_offline_a_drafter_does_without_its_generation_config(hub, monkeypatch):
    hf_hub_download(NAME, "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open(NAME, only_drafts=True).config.architecture == "LlamaForCausalLM"


def test_a_cache_with_only_the_notes_that_transformers_leaves_works_offline(hub, monkeypatch):
    folder = hub.commits[hub.main]
    for path in folder.iterdir():
        hf_hub_download(NAME, path.name)
    for absent in ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"):
        with pytest.raises(errors.EntryNotFoundError):
            hf_hub_download(NAME, absent)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_everything() == load_everything(str(folder))


@pytest.mark.parametrize("fault", [503, 429, "stall"])
@pytest.mark.parametrize("kind", ["listing", "header", "HEAD", "GET"])
def test_a_passing_fault_of_the_hub_does_not_end_a_start(hub, monkeypatch, kind, fault):
    if fault == "stall":
        monkeypatch.setattr("surefoot.checkpoint.hub._TIMEOUT_SECONDS", 0.5)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    hub.faults[kind] = [fault]
    assert ModelSource(Checkpoint.open(NAME), "auto").weight_bytes
    assert load_everything() == load_everything(str(hub.commits[hub.main]))
    assert hub.faults[kind] == []


def test_a_lasting_fault_does(hub, refused):
    hub.faults["listing"] = [503] * 100
    with refused("Cannot look up owner/tiny.*503"):
        Checkpoint.open(NAME)
    assert hub.waits == [1, 2, 4, 8, 8]


def test_a_long_header_is_read_whole(hub, monkeypatch):
    monkeypatch.setattr("surefoot.checkpoint.hub._USUAL_HEADER_BYTES", 100)
    assert Checkpoint.open(NAME).stored_dtype() == torch.bfloat16


def test_going_offline_is_not_mistaken_for_missing_files(hub, monkeypatch, refused):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("Cannot look up owner/tiny.*HF_HUB_OFFLINE"):
        Checkpoint.open(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    Checkpoint.open(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("The cache has no model.safetensors.*Cannot look up"):
        Checkpoint.open(NAME).weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_everything() == load_everything(str(hub.commits[hub.main]))


def test_all_files_come_from_one_commit(hub, tmp_path):
    expected = load_everything(str(hub.commits[hub.main]))
    Checkpoint.open(NAME)
    hub.main = "b" * 40
    hub.commits[hub.main] = write_tiny_llama(tmp_path / "second", seed=1, num_hidden_layers=1)
    assert load_everything() == expected
    assert Checkpoint.open(NAME, revision=hub.main).config.integer("num_hidden_layers") == 1


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("owner/typo", None, "neither a folder nor a model on the hub"),
        ("owner/bad--name", None, "neither a folder nor a model on the hub"),
        ("owner/gated", None, "is gated.*hf auth login"),
        (NAME, "v9", "has no revision 'v9'"),
    ],
)
def test_refusals(hub, refused, name, revision, message):
    with refused(message):
        Checkpoint.open(name, revision)


def test_a_folder_does_not_import_the_hub_client(folder):
    script = (
        "import sys; from surefoot.checkpoint.checkpoint import Checkpoint; Checkpoint.open(sys.argv[1]); "
        "print('huggingface_hub' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "False\n"


def test_the_options_choose_the_cache_the_token_and_the_tokenizers_revision(hub, tmp_path):
    hub.commits["b" * 40] = write_tiny_llama(tmp_path / "second")
    (tmp_path / "second" / "chat_template.jinja").write_text("second {{ messages[0].content }}")
    keywords = {"download_dir": tmp_path / "own", "hf_token": "hf_abc", "tokenizer_revision": "b" * 40}
    keywords |= {"spec_model": NAME, "spec_tokens": 1}
    for expected_tokens in ({"Bearer hf_abc"}, set()):
        hub.tokens.clear()
        sources = Sources(EngineOptions.from_keywords(NAME, keywords))
        with sources.target.checkpoint.weights():
            assert sources.tokenizer.read_chat([{"role": "user", "content": "a"}]).text == "second a"
        assert hub.tokens == expected_tokens
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def ggufs(hub, tmp_path):
    """A repository as people publish them, with the original's config.json."""
    hub.commits[hub.main] = folder = tmp_path / "ggufs"
    for name in ("tiny-Q4_K_M", "tiny-BF16", "mmproj-Q4_K_M"):
        write(folder / f"{name}.gguf", LLAMA | {"general.name": name}, LLAMA_TENSORS)
    write(folder / "tiny-Q2_K.gguf", LLAMA, {"w": ((256,), Q2_K)})
    write_splits(folder / "Q8_0" / "tiny-Q8_0", LLAMA | {"general.name": "splits"}, LLAMA_TENSORS)
    (folder / "config.json").write_text("{}")
    return folder


def fetch_gguf(name, revision=None):
    files = locate(name, revision)
    assert Tokenizer(files).encode("a") and all(path.is_file() for path in files.fetch_gguf().paths)
    return files.gguf.metadata["general.name"]


SPLITS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("ending", "files"),
    [("", ["tiny-Q4_K_M.gguf"]), (":bf16", ["tiny-BF16.gguf"]), (":Q8_0", SPLITS), (f"/{SPLITS[1]}", SPLITS)],
)
def test_only_the_chosen_gguf_files_are_downloaded_and_then_need_no_request(hub, ggufs, ending, files):
    title = fetch_gguf(NAME + ending)
    assert hub.downloads == files
    hub.requests.clear()
    assert fetch_gguf(NAME + ending) == title and locate(NAME + ending, None).gguf_at_hand() and hub.requests == []


def test_a_gguf_file_is_refused_before_it_is_downloaded(hub, ggufs, refused):
    (ggufs / SPLITS[2]).unlink()
    faults = {
        ":Q2_K": "has weights in Q2_K",
        ":Q5_K_M": "no GGUF file for 'Q5_K_M'.* these: BF16, Q2_K, Q4_K_M, Q8_0.$",
        "/other.gguf": "no GGUF file for 'other.gguf'",
        ":Q8_0": "has no 'Q8_0/tiny-Q8_0-00003-of-00003.gguf'",
    }
    for ending, message in faults.items():
        with refused(message):
            fetch_gguf(NAME + ending)
    with refused("owner/typo is neither a folder nor a model on the hub"):
        fetch_gguf("owner/typo:Q4_K_M")
    assert Tokenizer(Tokenizer.locate(f"{NAME}:Q2_K", None)).has_chat_template and hub.downloads == []


@pytest.mark.parametrize("drafts", [False, True])
def test_a_gpu_refuses_blocks_before_any_download(hub, ggufs, drafts):
    write(ggufs / "tiny-F32.gguf", LLAMA, {name: (shape, F32) for name, (shape, _) in LLAMA_TENSORS.items()})
    flags = {"speculative_config": {"model": NAME}} if drafts else {}
    sources = Sources(EngineOptions.from_keywords(NAME + ":F32" * drafts, flags))
    gpu = TritonDevice(torch.device("cpu"), print, 1)
    with pytest.raises(ConfigError, match="owner/tiny has weights in GGUF's Q8_0, which only the CPU runs"):
        start_rank(gpu, Ranks(), sources)
    assert hub.downloads == []


def test_rope_freqs_are_read_before_the_download(hub, ggufs):
    factors = [1.0 + index for index in range(16)]
    paths = write_splits(ggufs / "long-Q5_0", LLAMA, LLAMA_TENSORS | {"rope_freqs.weight": ((16,), F32)})
    tensor = GgufFile(paths[0]).tensors["rope_freqs.weight"]
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(struct.pack("<16f", *factors))

    def factors_read():
        return open_checkpoint(locate(f"{NAME}:Q5_0", None)).config.raw("rope_parameters")["factors"]

    assert factors_read() == factors and hub.downloads == []
    hf_hub_download(NAME, tensor.path.name)
    assert factors_read() == factors and hub.downloads == [tensor.path.name]


def test_what_is_cached_does_not_change_which_gguf_file_a_name_means(hub, ggufs):
    assert [fetch_gguf(f"{NAME}:BF16"), fetch_gguf(NAME)] == ["tiny-BF16", "tiny-Q4_K_M"]


def test_gguf_files_that_another_program_cached_load_offline(hub, ggufs, monkeypatch, refused):
    hf_hub_download(NAME, "tiny-BF16.gguf")
    hub.requests.clear()
    assert fetch_gguf(f"{NAME}:BF16") == "tiny-BF16" and hub.requests == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_gguf(NAME) == "tiny-BF16"
    with refused("HF_HUB_OFFLINE.* The cache of owner/tiny has no GGUF file for 'Q8_0'.* these: BF16"):
        fetch_gguf(f"{NAME}:Q8_0")


def test_gguf_files_across_revisions(hub, ggufs, tmp_path, refused):
    first, files = hub.main, locate(f"{NAME}:Q4_K_M", None)
    assert files.gguf.tensors
    hub.commits["b" * 40] = later = shutil.copytree(ggufs, tmp_path / "later")
    for tag in ("Q4_K_M", "Q6_K"):
        write(later / f"tiny-{tag}.gguf", LLAMA | {"general.name": f"later {tag}"}, LLAMA_TENSORS)
    hub.main = "b" * 40
    with refused("changed on the hub during the download"):
        files.fetch_gguf()
    assert fetch_gguf(f"{NAME}:Q4_K_M", first) == "tiny-Q4_K_M" and fetch_gguf(f"{NAME}:Q4_K_M") == "later Q4_K_M"
    hub.commits["c" * 40], hub.main = shutil.copytree(later, tmp_path / "last"), "c" * 40
    write(tmp_path / "last" / "tiny-Q5_0.gguf", LLAMA | {"general.name": "added"}, LLAMA_TENSORS)
    assert fetch_gguf(f"{NAME}:Q5_0") == "added"

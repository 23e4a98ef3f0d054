from dataclasses import fields
from pathlib import Path

import pytest
import typer

from support.serving import run_surefoot
from surefoot import LLM, __version__
from surefoot.cli.engine_flags import add_model_command
from surefoot.cli.serve import serve
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError

FLAGS = [option.name.replace("_", "-") for option in fields(EngineOptions) if option.metadata]
LIST_HEAVY_IMPORTS = """
import atexit, sys
atexit.register(lambda: print("imported:", *sorted({"torch", "fastapi", "uvicorn"} & set(sys.modules))))
"""


def parsed(*arguments, ignoring=None):
    calls = []

    def probe(options: EngineOptions, note: str = "") -> None:
        calls.append((options, note))

    app = typer.Typer()
    add_model_command(app, probe, ignoring)
    app(list(arguments), standalone_mode=False)
    return calls[0]


@pytest.mark.parametrize(
    ("line", "keywords"),
    [
        ("m", {}),
        ("m --max_num_seqs 3 --block-size=32", {"max_num_seqs": 3, "block_size": 32}),
        ("--no_async_scheduling m --enforce-eager", {"async_scheduling": False, "enforce_eager": True}),
        ("m --no-async-scheduling --async-scheduling", {}),
        ("m --max-model-len 8k --max-num-batched-tokens 2K", {"max_model_len": 8000, "max_num_batched_tokens": 2048}),
        (
            "m --max-model-len 25.6k --kv_cache_memory_bytes=1G",
            {"max_model_len": 25600, "kv_cache_memory_bytes": 2**30},
        ),
        ("--cudagraph-capture-sizes 1 2 4 m", {"cudagraph_capture_sizes": [1, 2, 4]}),
        ("--max-model-len auto --model m", {}),
        ("--model=m --max-model-len -1", {}),
        (
            "m -cc.cudagraph_capture_sizes+ 1,2 -cc.cudagraph-capture-sizes+=8 -cc.mode 0 -cc.splitting_ops+ a,b",
            {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 8], "mode": 0, "splitting_ops": ["a", "b"]}},
        ),
        (
            'm -sc {"method":"ngram"} -sc.prompt_lookup_max=4',
            {"speculative_config": {"method": "ngram", "prompt_lookup_max": 4}},
        ),
        ("m -tp 1 --pipeline_parallel_size=1 -dp=1 --no-enable-expert-parallel", {}),
        ('m -cc {"cudagraph_mode":"NONE"}', {"compilation_config": {"cudagraph_mode": "NONE"}}),
        ("m -cc.cudagraph_mode=PIECEWISE", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}),
        (
            'm --compilation_config.cudagraph-capture-sizes [1,8] -cc={"cudagraph_mode":"NONE"}',
            {"compilation_config": {"cudagraph_capture_sizes": [1, 8], "cudagraph_mode": "NONE"}},
        ),
        (
            "m --speculative-config.model a_b/c-1.7 --speculative-config.num_speculative_tokens=3",
            {"speculative_config": {"model": "a_b/c-1.7", "num_speculative_tokens": 3}},
        ),
    ],
)
def test_vllm_spellings(line, keywords):
    assert parsed(*line.split())[0] == EngineOptions(model="m", **keywords)


@pytest.mark.parametrize(
    ("line", "keyword", "value"),
    [
        ("-pp=4", "pipeline_parallel_size", 4),
        ("--data_parallel_size 2", "data_parallel_size", 2),
        ("--enable-expert-parallel", "enable_expert_parallel", True),
        ("-ep", "enable_expert_parallel", True),
        ("--all2all-backend naive", "all2all_backend", "naive"),
    ],
)
def test_parallelism_is_refused_by_name(line, keyword, value):
    message = f"{keyword} .* is {value!r}, but .* parallelism is not offered"
    with pytest.raises(ConfigError, match=message):
        parsed("m", *line.split())
    with pytest.raises(ConfigError, match=message):
        LLM("m", **{keyword: value})


def test_a_command_can_take_the_flags_of_serve():
    line = "m --port 1 --served-model-name a b --max-num-seqs 3"
    assert parsed(*line.split(), ignoring=serve)[0] == EngineOptions(model="m", max_num_seqs=3)


def test_values_are_never_respelled():
    options, note = parsed("--note", "--max_num_seqs", "--revision=a_b", "--", "-cc.a_b")
    assert (options.model, options.revision, note) == ("-cc.a_b", "a_b", "--max_num_seqs")


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "bench"])
def test_help_lists_every_engine_flag_and_imports_nothing_heavy(name):
    done = run_surefoot(name, "--help", prelude=LIST_HEAVY_IMPORTS)
    assert done.returncode == 0
    assert [flag for flag in FLAGS if f"--{flag} " not in done.stdout] == []
    assert done.stdout.endswith("imported:\n")


def test_the_docs_list_every_engine_flag():
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text().replace("[no-]", "")
    assert [flag for flag in FLAGS if f"`--{flag}" not in page] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve", "MODEL"),
        ("server m", "No such command"),
        ("serve m --pipeline_parallel_size 2", "--pipeline-parallel-size"),
        ("serve m --port 70000", "--port"),
        ("serve m --max-model-len 1.5K", "not a size"),
        ("serve m -cc {", "not valid JSON"),
        ("serve m -cc [] -cc.cudagraph_mode=FULL", "a JSON object"),
        ("serve m -cc.cudagraph_mode=FAST", "NONE, PIECEWISE, FULL, FULL_DECODE_ONLY, FULL_AND_PIECEWISE"),
        ("serve m -cc.cudagraph_capture_sizes=[]", "is empty"),
        ("serve m --cudagraph-capture-sizes 1 -2", "at least 1, not -2"),
        ("chat m --speculative-config.method psychic", "ngram"),
        ("generate m hello --top-p 7", "top_p"),
    ],
)
def test_a_bad_flag_is_one_line_before_anything_heavy_is_imported(line, cause):
    done = run_surefoot(*line.split(), prelude=LIST_HEAVY_IMPORTS)
    (message,) = done.stderr.splitlines()
    assert message.startswith("error: ") and cause in message
    assert done.returncode != 0
    assert done.stdout == "imported:\n"


def test_version():
    done = run_surefoot("--version")
    assert (done.returncode, done.stdout) == (0, f"surefoot {__version__}\n")

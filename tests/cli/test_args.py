import re
from dataclasses import fields
from pathlib import Path

import pytest

from support.serving import run_surefoot
from surefoot import __version__
from surefoot.cli.app import build_parser
from surefoot.cli.args import engine_options
from surefoot.cli.parser import UsageError
from surefoot.config.options import EngineOptions

FLAGS = [option.name.replace("_", "-") for option in fields(EngineOptions) if option.metadata]
LIST_HEAVY_IMPORTS = """
import atexit, sys
atexit.register(lambda: print("imported:", *sorted({"torch", "fastapi", "uvicorn"} & set(sys.modules))))
"""


def parsed(*arguments, command="generate"):
    args = build_parser().parse_args([command, *arguments])
    return engine_options(args), args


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
            {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 8]}},
        ),
        ("m --gpu-memory-util=0.5 --tensor-parallel 2", {"gpu_memory_utilization": 0.5, "tensor_parallel_size": 2}),
        ("m --device-memory-utilization 0.5 --no-async", {"gpu_memory_utilization": 0.5, "async_scheduling": False}),
        ("m -tp4 -n 2 -r1 -O3 -O=2 -O 1 -cc 3", {"tensor_parallel_size": 4, "nnodes": 2, "node_rank": 1}),
        ("m --hf-token --seed 1 --max-logprobs -1", {"seed": 1, "max_logprobs": 4096}),
        (
            'm --hf-overrides {"a":{"b":1,"c":{"d":2}}} --hf_overrides.a.c.e=False --hf-over.a.f+ x,3',
            {"hf_overrides": {"a": {"b": 1, "c": {"d": 2, "e": False}, "f": ["x", 3]}}},
        ),
        ("m --revision= --tokenizer None --max-model-len= --kv-transfer-config None", {}),
        (
            "m --spec-method ngram_gpu --spec-tokens 2 -sc.enforce_eager True",
            {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2, "enforce_eager": True}},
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


def test_verify_takes_the_flags_of_serve():
    line = "m --port 1 --served-model-name a b --max-num-seqs 3"
    assert parsed(*line.split(), command="verify")[0] == EngineOptions(model="m", max_num_seqs=3)


def test_values_are_never_respelled():
    options, args = parsed(
        "--stop", "--max_num_seqs", "--stop", "--", "--stop=", "--revision=a_b", "--", "-cc.a_b", "-h"
    )
    assert (options.model, options.revision, args.prompt) == ("-cc.a_b", "a_b", "-h")
    assert args.stop == ["--max_num_seqs", "--", ""]


@pytest.mark.parametrize("line", ["m --raw --seed 1 hi", "--raw m hi --seed 1", "hi --seed 1 --model m --raw"])
def test_flags_may_stand_anywhere(line):
    options, args = parsed(*line.split())
    assert (options.model, options.seed, args.prompt, args.raw) == ("m", 1, "hi", True)


def test_a_flag_whose_value_is_missing_does_not_swallow_the_next():
    with pytest.raises(UsageError, match="--served-model-name needs a value"):
        parsed("m", "--served-model-name", "--api_key", "k", command="serve")


def test_all_unknown_flags_are_named():
    with pytest.raises(UsageError) as error:
        parsed("m", "--max-num", "1", "-t", "2", "--seed.a=1", "--enforce-eagre", "- a list")
    assert [line.partition(" See surefoot generate --help.")[0] for line in error.value.lines] == [
        "The flag --max-num may be --max-num-seqs, --max-num-batched-tokens, --max-num-scheduled-tokens, "
        "--max-num-active-seqs, --max-num-queued-tokens or others.",
        "No such option: -t. Did you mean -tp?",
        "No such option: --seed.a. Only a key of a JSON flag may follow a dot.",
        "No such option: --enforce-eagre. Did you mean --enforce-eager?",
        "No such option: - a list.",
    ]


@pytest.mark.parametrize(
    "line", ["serve", "serve m n", "serve m --port", "serve m --port x", "chat m --enforce-eager=1"]
)
def test_a_line_that_cannot_be_parsed_gives_status_2(line):
    done = run_surefoot(*line.split())
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "verify", "bench", "train-drafter"])
def test_help_lists_the_engine_flags_and_imports_nothing_heavy(name):
    flags = ["revision", "download-dir", "hf-token", "device", "threads"] if name == "train-drafter" else FLAGS
    done = run_surefoot(name, "--help", prelude=LIST_HEAVY_IMPORTS)
    assert done.returncode == 0
    assert [flag for flag in flags if not re.search(f"\n  --{flag}[ ,]", done.stdout)] == []
    assert done.stdout.endswith("imported:\n")


def test_the_docs_list_every_engine_flag():
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text().replace("[no-]", "")
    assert [flag for flag in FLAGS if f"`--{flag}" not in page] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve", "MODEL"),
        ("server m", "invalid choice: 'server'"),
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

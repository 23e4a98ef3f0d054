"""pytest hooks for machines with and without a GPU. Only `--gpu` may leave a folder out, and it says which."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support.tiny import SMOLLM

TESTS = Path(__file__).parents[1]
NEEDS = {
    "backends": "surefoot.backends.cpu._native",
    "ops": "surefoot.backends.cpu._native",
    "server": "fastapi",
    "cli/test_bad_starts.py": "fastapi",
    "structured_output": "llguidance",
    "test_limits.py": "llguidance",
    "lora/test_against_peft.py": "peft",
    "models/test_inkling.py": "peft",
    "models/test_kimi.py": "peft",
    "models/test_dflash_config.py": "dflash",
    "spec_decode/test_block_oracles.py": "dflash",
    "training/test_publishing.py": "dflash",
    "test_docs.py": "markdown_it",
    "test_examples.py": "fastapi",
}
NEED_THE_HUB = ("real", "server", "checkpoint", "tokenizer")


@cache
def left_out():
    from huggingface_hub import try_to_load_from_cache

    reasons = {path: f"needs {module}" for path, module in NEEDS.items() if find_spec(module) is None}
    if not isinstance(try_to_load_from_cache(SMOLLM, "model.safetensors"), str):
        reasons |= dict.fromkeys(NEED_THE_HUB, f"needs {SMOLLM} in the cache")
    return reasons


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Insist on a GPU, and leave out what this machine lacks.")


def pytest_report_header(config):
    return [f"left out: tests/{path} {reason}" for path, reason in left_out().items()] if config.option.gpu else []


def pytest_ignore_collect(collection_path, config):
    return (config.option.gpu and collection_path in [TESTS / path for path in left_out()]) or None


def pytest_collection_modifyitems(config, items):
    has_gpu = torch.cuda.is_available()
    if config.option.gpu and not has_gpu:
        raise pytest.UsageError(f"torch {torch.__version__} finds no GPU.")
    marker, reason = ("cpu_backend", "the default device is a GPU") if has_gpu else ("needs_gpu", "there is no GPU")
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))

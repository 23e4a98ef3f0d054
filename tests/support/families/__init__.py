"""A tiny checkpoint of every registered family."""

import functools
import tempfile
from pathlib import Path

import torch

from support.families import deepseek_v4, dense, gemma, gpt_oss, inkling, kimi, pre_norm, vision, voxtral

TINY = pre_norm.TINY | voxtral.TINY | kimi.TINY | inkling.TINY | deepseek_v4.TINY | gpt_oss.TINY | gemma.TINY
TINY |= dense.TINY | vision.TINY

_shared_folder = tempfile.TemporaryDirectory()


def write_family(folder, architecture, *, dtype=torch.float32, **overrides):
    TINY[architecture].write(folder, dtype, **overrides)
    return folder


@functools.cache
def tiny_family(architecture):
    """In bfloat16, shared by the tests that only read it."""
    return write_family(Path(_shared_folder.name) / architecture, architecture, dtype=torch.bfloat16)

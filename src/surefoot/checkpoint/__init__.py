"""Reads a model's files: its config, weights, tokenizer and chat template. Nothing in them is run as code."""

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.configs.block import BlockDrafterConfig
from surefoot.checkpoint.configs.block_formats import is_block_drafter, read_block_drafter, refuse_drafter_side_files
from surefoot.checkpoint.configs.decoder import DecoderConfig
from surefoot.checkpoint.configs.rope import LinearScaling, Llama3Scaling, RopeConfig, YarnScaling
from surefoot.checkpoint.text.tokenizer import Tokenizer
from surefoot.checkpoint.weights import Weights

__all__ = [
    "BlockDrafterConfig",
    "Checkpoint",
    "Config",
    "DecoderConfig",
    "LinearScaling",
    "Llama3Scaling",
    "RopeConfig",
    "Tokenizer",
    "Weights",
    "YarnScaling",
    "is_block_drafter",
    "read_block_drafter",
    "refuse_drafter_side_files",
]

"""Reads a model's files: its config, weights, tokenizer and chat template. Nothing in them is run as code."""

from surefoot.checkpoint.block_config import BlockDrafterConfig
from surefoot.checkpoint.block_formats import is_block_drafter, read_block_drafter, refuse_drafter_side_files
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.decoder_config import DecoderConfig
from surefoot.checkpoint.rope_config import LinearScaling, Llama3Scaling, RopeConfig, YarnScaling
from surefoot.checkpoint.tokenizer import Tokenizer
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

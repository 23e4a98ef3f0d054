"""Reads a model's files: its config, weights, tokenizer and chat template. Nothing in them is run as code."""

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.decoder_config import DecoderConfig
from surefoot.checkpoint.rope_config import LinearScaling, Llama3Scaling, RopeConfig, YarnScaling
from surefoot.checkpoint.tokenizer import Tokenizer
from surefoot.checkpoint.weights import Weights

__all__ = [
    "Checkpoint",
    "Config",
    "DecoderConfig",
    "LinearScaling",
    "Llama3Scaling",
    "RopeConfig",
    "Tokenizer",
    "Weights",
    "YarnScaling",
]

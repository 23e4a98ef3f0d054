"""Whisper's encoder, and its projection into a decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surefoot.layers.encoder import Chunk, Chunks, Encoder, EncoderBuffers, EncoderProgram, Slices, encoder_scope
from surefoot.layers.encoder_transformer import (
    EncoderConfig,
    EncoderTransformer,
    LayerNames,
    LayerNorm,
    MLPProjector,
    TransformerBuffers,
    final_norm,
    project,
)
from surefoot.layers.scope import Scope
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.ops.needs import Needs

_EPSILON = 1e-5
_CONV_KERNEL_SIZE = 3
_NAMES = LayerNames(
    layers="layers",
    attention_norm="self_attn_layer_norm",
    qkv=tuple(f"self_attn.{name}_proj" for name in "qkv"),
    out_proj="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    fc1="fc1",
    fc2="fc2",
    keys_have_bias=False,
)


class AudioEncoder(Encoder):
    """Its feature is the spectrogram of one window of audio."""

    unit = "windows"

    def __init__(self, tower: Scope, projector: Scope, config: AudioConfig, hidden_size: int) -> None:
        super().__init__(tower, config.token_id, config.tokens, hidden_size)
        tower, projector = (replace(encoder_scope(each), loras=None) for each in (tower, projector))
        self.config, width = config, config.hidden_size
        self.conv1 = _Convolution(tower / "conv1", config.mel_bins, width, stride=1)
        self.conv2 = _Convolution(tower / "conv2", width, width, stride=2)
        self.embed_positions = tower.constant(tower.read("embed_positions.weight", (config.frames, width)))
        layers = EncoderConfig(width, config.intermediate_size, config.num_layers, config.num_heads, _EPSILON, False)
        self.transformer = EncoderTransformer(tower, layers, _NAMES)
        self.layer_norm = LayerNorm(tower / "layer_norm", width, _EPSILON)
        widths = config.frames_per_token * width, hidden_size, hidden_size
        self.projector = MLPProjector(projector, ("linear_1", "linear_2"), widths, bias=False)
        self._projector_needs = projector.needs

    def work(self, tokens: int) -> int:
        config = self.config
        convolutions = config.columns * self.conv1.work + config.frames * self.conv2.work
        return convolutions + self.transformer.work(config.frames) + tokens * self.projector.work

    def blank(self) -> tuple[NDArray[Any], int]:
        return np.zeros((self.config.columns, self.config.mel_bins), np.float32), self.config.tokens

    def allocate(self, buffers: EncoderBuffers) -> EncoderProgram:
        config = self.config
        # A row for each column of the spectrogram, between two rows of zeros.
        features, convolved = (
            buffers.zeros(config.columns + 2, size) for size in (config.mel_bins, config.hidden_size)
        )
        columns, tokens = (
            Chunks(buffers, config.columns, Needs()),
            Chunks(buffers, config.tokens, self._projector_needs),
        )
        frames = TransformerBuffers(self.transformer, buffers, config.frames)

        def run(spectrogram: NDArray[Any], outs: Sequence[Tensor]) -> Slices:
            buffers.backend.upload(features[1:-1], spectrogram)
            own = frames.begin(config.frames)
            yield from self.conv1(features, convolved[1:-1], columns.of(config.columns))
            yield from self.conv2(convolved, own.residual, own.chunks)
            for rows, step in own.chunks:
                step.ops.add(self.embed_positions[rows], own.residual[rows], 1, own.residual[rows], step.live)
            for layer in range(config.num_layers):
                yield from self.transformer.run(layer, own)
            yield from project(self.projector, tokens, final_norm(self.layer_norm, own), outs[0])

        return run


class _Convolution:
    """With its GELU. It is a matmul of rows that overlap, and every rank has it whole."""

    def __init__(self, scope: Scope, inputs: int, outputs: int, stride: int) -> None:
        by_column = scope.read("weight", (outputs, inputs, _CONV_KERNEL_SIZE)).transpose(1, 2).flatten(1)
        self.weight = scope.pack(by_column, exact=True)
        self.bias = scope.constant(scope.read("bias", (outputs,)))
        self.work = by_column.numel()
        self._stride = stride * inputs

    def __call__(self, padded: Tensor, out: Tensor, chunks: Sequence[Chunk]) -> Slices:
        windows = padded.as_strided((len(out), self.weight.inputs), (self._stride, 1))
        for chunk in chunks:
            rows, step = chunk
            step.ops.linear(windows[rows], self.weight, self.bias, out[rows], step.live)
            step.ops.gelu(out[rows], step.live)
            yield chunk.size * self.work

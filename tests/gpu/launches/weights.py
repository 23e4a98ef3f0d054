"""Quantized and scaled weights. The two matmuls share their inner loop, so each takes one width of weight."""

from functools import partial

import torch
from gpu.recorder import Recorder

from surefoot.quantization.block_scaled import MXFP4, ScaledFormat
from surefoot.quantization.integer import row_bytes
from surefoot.quantization.weight import Weight


def launches():
    device = Recorder()
    ops, floats = device.ops, partial(device.zeros, dtype=torch.float32)
    live, chosen = device.zeros((1,), torch.int32), device.zeros((8, 8), torch.int32)
    table = Weight(device.zeros((4096, row_bytes(4096, 8)), torch.uint8), 4096, 4096, 8)
    stack = Weight(device.zeros((128, 768, row_bytes(2048, 4)), torch.uint8), 768, 2048, 4)
    ops.embed(chosen[0], table, floats((8, 4096)), live)
    ops.linear(floats((128, 4096)), table, None, floats((128, 4096)), live)
    ops.grouped_gemm(floats((8, 8, 2048)), stack, chosen, floats((8, 8, 768)), live)

    def scaled(format, *shape):
        data = device.zeros((*shape[:-1], format.row_bytes(shape[-1])), torch.uint8)
        return Weight(data, *shape[-2:], scaled=format, input_dtype=torch.bfloat16)

    ops.linear(floats((128, 4096)), scaled(ScaledFormat(8, 128), 4096, 4096), None, floats((128, 4096)), live)
    ops.grouped_gemm(floats((8, 8, 2048)), scaled(MXFP4, 128, 768, 2048), chosen, floats((8, 8, 768)), live)
    return device.launches

"""Quantized and scaled weights. The two GEMMs share their inner loop, so each takes one width of weight."""

from functools import partial

import torch
from gpu.recorder import Recorder

from surefoot.quantization.block_scaled import FP8, MXFP4
from surefoot.quantization.integer import INT8, stored_format


def launches():
    device = Recorder()
    ops, floats = device.ops, partial(device.zeros, dtype=torch.float32)
    live, chosen = device.zeros((1,), torch.int32), device.zeros((8, 8), torch.int32)
    table = device.blank_weight(INT8, 4096, 4096)
    stack = device.blank_weight(stored_format(4, 128, torch.float16, has_zeros=True), 128, 768, 2048)
    ops.embed(chosen[0], table, floats((8, 4096)), live)
    ops.linear(floats((128, 4096)), table, None, floats((128, 4096)), live)
    ops.grouped_gemm(floats((8, 8, 2048)), stack, chosen, floats((8, 8, 768)), live)

    def scaled(format, *shape):
        return device.blank_weight(format.for_model(torch.bfloat16), *shape)

    ops.linear(floats((128, 4096)), scaled(FP8[128], 4096, 4096), None, floats((128, 4096)), live)
    stack, bias = scaled(MXFP4, 128, 768, 2048), floats((128, 768))
    ops.grouped_gemm(floats((8, 8, 2048)), stack, chosen, floats((8, 8, 768)), live, bias)
    return device.launches

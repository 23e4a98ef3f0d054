"""Attention is slow to compile, so each family takes either few tokens or many. Their tiles are the same."""

from gpu.recorder import FEW, MANY, launches_of_a_family

from support import real_shapes


def launches():
    return [
        *launches_of_a_family(real_shapes.QWEN3_30B_A3B, MANY, "paged_attention"),  # Its heads are the Llama's size.
        *launches_of_a_family(real_shapes.DEEPSEEK_V2_LITE, FEW),
        *launches_of_a_family(real_shapes.GLM_4_7_FLASH, MANY),
        *launches_of_a_family(real_shapes.QWEN3_5_35B_A3B, FEW),
    ]

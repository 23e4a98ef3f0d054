"""Compiles, for one GPU, every launch of a step at the shapes of real models. It needs no GPU.

usage, from tests/: python -m gpu.compile_ahead TARGET. Prints each kernel's name and its shared memory, as JSON.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from support import real_shapes
from surefoot.backends.attention import attention_backend
from surefoot.backends.buffers import AdaptedRows, AdapterStack, DeltaGates, Routing, State, StateMarks, Weight
from surefoot.backends.cuda.device import TritonDevice
from surefoot.backends.quantization import row_bytes
from surefoot.checkpoint import Checkpoint
from surefoot.checkpoint.block_config import BlockDrafterConfig, ConvolutionConfig, LayerMask, SelectorConfig
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.graphs.capture import run_in_place
from surefoot.graphs.key import GraphKey
from surefoot.graphs.limits import Capacity
from surefoot.graphs.settings import GraphSettings
from surefoot.layers.scope import Scope
from surefoot.models import family_of
from surefoot.models.block_drafter import BlockDrafterModel
from surefoot.runner.model_program import target_program
from surefoot.speculation.block import BlockDrafter

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32", torch.uint8: "*u8"}
DRAFTS = 7
FEW, MANY = GraphKey(8, 1, 8), GraphKey(2048, 4, None)
# Their tiles are the same in every model, so only the Llama's are compiled.
COMMON_KERNELS = {"matmul", "add_splits", "gather", "add_norm", "gated_silu", "measure_step", "fill_step"}


class Recorder(TritonDevice):
    """Its tensors have shapes and no memory."""

    def __init__(self):
        self.launches = []
        super().__init__(torch.device("meta"), self.launches.append)

    def scope(self):
        return Scope(self, attention_backend("native", self.ops), DummyWeights(self.device), torch.bfloat16, 8192)


def build(device, fields):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields))
        checkpoint = Checkpoint.open(folder)
    family = family_of(checkpoint)
    return family.build(device.scope(), family.read_config(checkpoint.config))


def program_of(model, device):
    return target_program(model, device, Capacity(256, 2048, 8192, model.config.vocab_size, 16, 4096, DRAFTS), 20)


def launches_of_a_family(fields, key, *left_out):
    device = Recorder()
    target = program_of(build(device, fields), device)
    target.stages[0](target.buffers, key, run_in_place)
    return [launch for launch in device.launches if launch.kernel.__name__ not in (*COMMON_KERNELS, *left_out)]


def launches_of_other_options():
    """Routing by groups, a decay for each channel, no drafts, and adapters."""
    device = Recorder()
    ops, integers = device.ops, partial(device.zeros, dtype=torch.int32)
    floats, live, chosen = partial(device.zeros, dtype=torch.float32), integers((1,)), integers((8, 8))
    ops.route(floats((8, 256)), floats((256,)), Routing(True, True, 2.5, 8, 4, 2), chosen, floats((8, 8)), live)
    factor, rows = device.zeros((32, 16, 4096), torch.bfloat16), AdaptedRows(integers((8,)), live)
    for inputs, choices in ((floats((8, 8, 4096)), chosen), (floats((8, 8, 4096)), None), (None, chosen)):
        ops.adapt(inputs, AdapterStack(factor, factor, integers((4, 8))), rows, choices, floats((8, 8, 4096)), live)
    gates = DeltaGates(floats((8, 32)), floats((8, 4096)), floats((4096,)), floats((32,)))
    state = State(floats((1, 32, 128 * 128)), StateMarks(live, live))
    step = SimpleNamespace(request_rows=live, query_starts=integers((2,)), positions=integers((8,)))
    ops.delta_rule(floats((8, 3 * 4096)), gates, 128, state, step, floats((8, 4096)))
    ops.token_requests(step, rows.requests)
    return device.launches


def launches_of_quantized_weights():
    """The two kinds of matmul share their inner loop, so each takes one width of weight."""
    device = Recorder()
    ops, floats = device.ops, partial(device.zeros, dtype=torch.float32)
    live, chosen = device.zeros((1,), torch.int32), device.zeros((8, 8), torch.int32)
    table = Weight(device.zeros((4096, row_bytes(4096, 8)), torch.uint8), 4096, 4096, 8)
    stack = Weight(device.zeros((128, 768, row_bytes(2048, 4)), torch.uint8), 768, 2048, 4)
    ops.embed(chosen[0], table, floats((8, 4096)), live)
    ops.linear(floats((128, 4096)), table, None, floats((128, 4096)), live)
    ops.grouped_linear(floats((8, 8, 2048)), stack, chosen, floats((8, 8, 768)), live)
    return device.launches


def launches_of_a_llama_and_drafters():
    device = Recorder()
    model = build(device, real_shapes.LLAMA_8B)
    config = model.config
    taps = model.tap((-1, 0))
    # Every head and option of the three block drafters at once.
    block = BlockDrafterConfig(
        method="dspark",
        decoder=config,
        masks=(LayerMask(causal=False, window=2048),),
        target_hidden_size=4096,
        num_target_layers=1,
        tap_ids=(-1, 0),
        block_size=8,
        mask_token_id=0,
        sample_from_anchor=False,
        draft_vocab_size=config.vocab_size,
        logit_cap=30.0,
        convolution=ConvolutionConfig(2, 16),
        selector=SelectorConfig(256, 16),
        markov_rank=256,
        confidence_head=True,
    )
    target = program_of(model, device)
    drafter_model = BlockDrafterModel(device.scope(), block, model, DRAFTS)
    drafter = BlockDrafter(drafter_model, target, taps, GraphSettings(enforce_eager=True), shares_out=True)
    for key in (FEW, MANY):
        for stage in target.stages:
            stage(target.buffers, key, run_in_place)
    drafter._step(drafter.graphs.buffers, FEW, run_in_place)

    ops, table, layout, logits = (
        device.ops,
        target.buffers.requests.table,
        target.buffers.layout,
        target.buffers.slab_logits,
    )
    ops.append_draft(table, layout, target.buffers.samples.token_ids)
    ops.ngram(table, layout.request_rows, 3, 8, DRAFTS)
    ops.share_drafts(table, layout.request_rows, layout.live_tokens)
    ops.spread(logits[:, :32000], device.zeros((32000,), torch.int32), logits, layout.live_tokens)
    return device.launches


def all_launches():
    """Attention is slow to compile, so each family takes either few tokens or many. Their tiles are the same."""
    return [
        *launches_of_a_llama_and_drafters(),
        *launches_of_a_family(real_shapes.QWEN3_30B_A3B, MANY, "attend"),  # Its heads are the Llama's size.
        *launches_of_a_family(real_shapes.DEEPSEEK_V2_LITE, FEW),
        *launches_of_a_family(real_shapes.GLM_4_7_FLASH, MANY),
        *launches_of_a_family(real_shapes.QWEN3_5_35B_A3B, FEW),
        *launches_of_other_options(),
        *launches_of_quantized_weights(),
    ]


def source_of(launch):
    """Specialised as Triton would at a launch: on None, on 1, and on multiples of 16."""
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(launch.kernel.params):
        name, value = parameter.name, launch.arguments[parameter.name]
        specialized = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (specialized and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        if (is_tensor and value.storage_offset() * value.element_size() % 16 == 0) or (specialized and value % 16 == 0):
            aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(launch.kernel, signature, constants, aligned)


def main(target):
    if TARGETS[target].backend == "hip":
        torch.version.hip = "ahead of time"
    shared, seen = {}, set()
    for launch in all_launches():
        source = source_of(launch)
        if source.hash() not in seen:
            seen.add(source.hash())
            compiled = triton.compile(source, TARGETS[target], dict(launch.options))
            name = launch.kernel.__name__
            shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(sys.argv[1])

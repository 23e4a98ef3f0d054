"""Compiles, for one GPU, every launch of a step at the shapes of real 8B models. It needs no GPU.

usage: compile_ahead.py TARGET. Prints each kernel's name and its shared memory, as JSON.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from surefoot.backends.attention import attention_backend
from surefoot.backends.cuda.device import TritonDevice
from surefoot.checkpoint import Checkpoint, DecoderConfig
from surefoot.checkpoint.block_config import BlockDrafterConfig, ConvolutionConfig, LayerMask, SelectorConfig
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.graphs.capture import run_in_place
from surefoot.graphs.key import GraphKey
from surefoot.graphs.limits import Capacity
from surefoot.graphs.settings import GraphSettings
from surefoot.layers.scope import Scope
from surefoot.models import llama
from surefoot.models.block_drafter import BlockDrafterModel
from surefoot.runner.model_program import target_program
from surefoot.speculation.block import BlockDrafter

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32"}
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class Recorder(TritonDevice):
    """Its tensors have shapes and no memory."""

    def __init__(self):
        self.launches = []
        super().__init__(torch.device("meta"), self.launches.append)

    def scope(self):
        return Scope(self, attention_backend("native", self.ops), DummyWeights(self.device), torch.bfloat16, 8192)


def launches_of_a_step():
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_8B))
        config = DecoderConfig.read(Checkpoint.open(folder).config)
    device, drafts = Recorder(), 7
    model = llama.build(device.scope(), config)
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
    target = target_program(model, device, Capacity(256, 2048, 8192, config.vocab_size, 16, 4096, drafts), 20)
    drafter_model = BlockDrafterModel(device.scope(), block, model, drafts)
    drafter = BlockDrafter(drafter_model, target, taps, GraphSettings(enforce_eager=True), None)
    drafter._choice = replace(drafter._choice, with_confidence=True)
    few, many = GraphKey(8, 1, 8), GraphKey(2048, 4, None)
    for key in (few, many):
        for stage in target.stages:
            stage(target.buffers, key, run_in_place)
    drafter._step(drafter.graphs.buffers, few, run_in_place)

    ops, table, layout, logits = (
        device.ops,
        target.buffers.requests.table,
        target.buffers.layout,
        target.buffers.slab_logits,
    )
    ops.append_draft(table, layout, target.buffers.samples.token_ids)
    ops.ngram(table, layout.request_rows, 3, 8, drafts)
    ops.share_drafts(table, layout.request_rows, layout.live_tokens)
    ops.spread(logits[:, :32000], device.zeros((32000,), torch.int32), logits, layout.live_tokens)
    return device.launches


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
    for launch in launches_of_a_step():
        source = source_of(launch)
        if source.hash() not in seen:
            seen.add(source.hash())
            compiled = triton.compile(source, TARGETS[target], dict(launch.options))
            name = launch.kernel.__name__
            shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(sys.argv[1])

"""Compiles, for some GPUs, every launch of a step at the shapes of real models. It needs no GPU.

usage, from tests/: python -m gpu.compile_ahead TARGET[,TARGET ...] [MODULE ...], of those in launches/.
Prints a line of JSON for each target, with each kernel's name and its shared memory.
"""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from surefoot.host.memory import collect_rarely

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32", torch.uint8: "*u8"}


def all_launches(modules):
    modules = modules or sorted(path.stem for path in Path(__file__).with_name("launches").glob("*.py"))
    return [launch for name in modules for launch in importlib.import_module(f"gpu.launches.{name}").launches()]


def source_of(launch):
    """Specialised as Triton would at a launch: on None, on 1, and on multiples of 16."""
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(launch.kernel.params):
        name, value = parameter.name, launch.arguments[parameter.name]
        specialized = not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (specialized and type(value) is int and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        number = value.storage_offset() * value.element_size() if is_tensor else value
        if specialized and not parameter.do_not_specialize_on_alignment and type(number) is int and number % 16 == 0:
            aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(launch.kernel, signature, constants, aligned)


def without_sizes(launch):
    """Matmuls whose tiles are cut off at the same edges, and whose loops are alike, differ only in some constants."""
    if launch.kernel.__name__ != "gemm":
        return launch
    given = launch.arguments
    sizes = {
        "INPUTS": given["INPUTS"] % given["TILE_DEPTH"],
        "OUTPUTS": given["OUTPUTS"] % given["TILE_COLUMNS"],
        "SPLITS": min(given["SPLITS"], 2),
        "SPLIT_DEPTH": min(given["SPLIT_DEPTH"], 2 * given["TILE_DEPTH"]),
    }
    return replace(launch, arguments=given | sizes)


def shared_memory(target, modules):
    torch.version.hip = "ahead of time" if TARGETS[target].backend == "hip" else None
    shared, seen = {}, set()
    for launch in all_launches(modules):
        if (variant := source_of(without_sizes(launch)).hash()) not in seen:
            seen.add(variant)
            compiled = triton.compile(source_of(launch), TARGETS[target], dict(launch.options))
            name = launch.kernel.__name__
            shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
    return shared


def main(targets, *modules):
    for target in targets.split(","):
        print(json.dumps(shared_memory(target, modules)))


if __name__ == "__main__":
    collect_rarely()
    main(*sys.argv[1:])

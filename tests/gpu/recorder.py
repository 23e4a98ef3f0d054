"""Records the launches of models that have shapes and no memory."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from surefoot.backends.cuda.device import TritonDevice
from surefoot.backends.interface import attention_backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.distributed.sharding import Ranks
from surefoot.graphs.capture import run_in_place
from surefoot.graphs.key import GraphKey
from surefoot.graphs.limits import Capacity
from surefoot.layers.lora import LoRABank
from surefoot.layers.scope import Scope
from surefoot.models.registry import family_of
from surefoot.quantization.integer import IntegerFormat
from surefoot.quantization.weight import Weight
from surefoot.runner.model_program import target_program

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


class Setting(NamedTuple):
    """What must not change an answer."""

    drafts: int
    ranks: int
    context: int
    steps: tuple[int, ...]  # The tokens of each.

    @property
    def rows(self):
        return self.steps[0]


class _LastRank(Ranks):
    def __init__(self, size):
        self.tp_rank, self.size = size - 1, size

    def all_gather(self, *_):
        pass


class _Weights(DummyWeights):
    def read(self, name, shape, rows=None):
        tensor = super().read(name, shape, rows)
        return torch.zeros(tensor.shape) if name.endswith("A_log") else tensor  # The host takes its exp.


class Recorder(TritonDevice):
    """Its tensors have shapes and no memory."""

    def __init__(self):
        self.launches = []
        super().__init__(torch.device("meta"), self.launches.append)

    def blank_weight(self, format, *shape):
        """The last two of `shape` are its outputs and inputs."""
        data = self.zeros((*shape[:-1], format.row_bytes(shape[-1]) // format.dtype.itemsize), format.dtype)
        return Weight(data, *shape[-2:], format)

    def pack(self, matrix, format):
        """Rounding to integers would take minutes, even without values."""
        return (
            self.blank_weight(format, *matrix.shape)
            if isinstance(format, IntegerFormat)
            else super().pack(matrix, format)
        )

    def pack_stack(self, matrices, count, format):
        weight = self.pack(next(iter(matrices)), format)
        return replace(weight, data=self.zeros((count, *weight.data.shape), weight.data.dtype))

    def scope(self):
        return Scope(self, attention_backend("native", self.ops), _Weights(self.device), torch.bfloat16, 8192)


def shapes_of(name, **changes):
    fields = json.loads((SHAPES / f"{name}.json").read_text())
    (fields.get("text_config") or fields).update(changes)
    return fields


def build(device, fields, setting, loras=False, preprocessor=None, **scope):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields))
        checkpoint = Checkpoint.open(folder)
    family, bank = family_of(checkpoint), LoRABank(device, 1, 16, torch.bfloat16) if loras else None
    own = replace(device.scope(), ranks=_LastRank(setting.ranks), loras=bank, **scope)
    config = family.read_config(checkpoint.config)
    if preprocessor:
        config = replace(config, vision=family.read_vision(checkpoint.config, Config(preprocessor)))
    return family.build(own, config)


def program_of(model, device, setting, lookup=None):
    limits = 128, 2048, setting.context, model.config.vocab_size, 16, 4096, setting.drafts
    return target_program(model, device, Capacity(*limits, max_loras=int(bool(model.loras))), 20, lookup)


def run(program, setting, stages=1):
    """The second stage samples."""
    capacity = program.buffers.capacity
    for tokens in setting.steps:
        for stage in program.stages[:stages]:
            key = GraphKey(tokens, min(tokens, capacity.max_num_seqs), None, capacity.max_loras)
            stage(program.buffers, key, run_in_place)

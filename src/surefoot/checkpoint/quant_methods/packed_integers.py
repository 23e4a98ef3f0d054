"""Integers as checkpoints pack them in int32, moved to the order of an `IntegerMatrix` a word at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.safetensors_file import ID_DTYPES, ShapeOnlyFile
from surefoot.checkpoint.stored_tensors import StoredTensors
from surefoot.errors import CheckpointError
from surefoot.quantization.integer import GROUP

WORDS = ("I32",)
WORDS_REMEDY = "Packed integers must be stored as I32. Use another model."
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # In a word of AWQ's, the nibble of each output.
REORDERED = "which puts the inputs of a group out of order, and is not supported. Use a checkpoint made without it."

_SLAB_WORDS = 1 << 17  # With its temporaries it stays in the L2 cache, which is three times as fast.


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def read_bits(section: Config, field: str, *allowed: int, default: int | None = None) -> int:
    bits = section.integer(field, default or ...)
    if bits not in allowed:
        raise section.error(field, f"but only {' and '.join(map(str, allowed))} bits are supported. Use another model.")
    return bits


def read_group_size(section: Config, field: str, default: int) -> int:
    """0 if all the inputs share a scale."""
    size = max(0, section.integer(field, default or -1, minimum=-1))
    if size % GROUP:
        raise section.error(field, f"but a group must be a multiple of {GROUP} inputs, or all. Use another model.")
    return size


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields along the last axis, lowest first."""
    fields = words.contiguous().view(torch.uint8)
    return fields if bits == 8 else torch.stack([fields & 15, fields >> 4], dim=-1).flatten(-2)


def as_zeros(fields: Tensor, bits: int) -> Tensor:
    """Unsigned zero points, for the codes of `from_plain`."""
    return fields.to(torch.int16) - 128 * (bits == 8)


def from_plain(words: Tensor, bits: int) -> Tensor:
    """From [outputs, words], with unsigned fields in the order of the inputs."""
    if bits == 8:
        return words.contiguous().view(torch.uint8) ^ 0x80
    words = words.clone(memory_format=torch.contiguous_format)
    for slab in torch.split(words.view(-1), _SLAB_WORDS):
        _swap(slab, slab, 8, 0x0000FF00)
        _swap(slab, slab, 4, 0x00F000F0)
    return words.view(torch.uint8)


def from_awq(words: Tensor, outputs: range) -> Tensor:
    """From [inputs, outputs / 8]. Each square of 8 by 8 nibbles is transposed, and then the words are."""
    words = words[:, outputs.start // 8 : words_for(outputs.stop, 4)]
    if lacking := -len(words) % 8:
        words = pad(words, (0, 0, 0, lacking))
    squares = torch.unflatten(words, 0, (-1, 2, 2, 2))
    result = words.new_empty(words.shape[1], 2, 2, 2, len(squares))
    count = max(16, _SLAB_WORDS // squares[0].numel())  # Sixteen words fill a cache line of the result.
    for part, stored in zip(torch.split(result, count, -1), torch.split(squares, count), strict=True):
        slab = stored.clone(memory_format=torch.contiguous_format)
        for axis, shift, mask in ((1, 4, 0x0F0F0F0F), (3, 8, 0x00FF00FF), (2, 16, 0x0000FFFF)):
            _swap(slab.select(axis, 0), slab.select(axis, 1), shift, mask)
        part.copy_(slab.permute(4, 3, 1, 2, 0))
    return result.flatten(0, 3)[outputs.start % 8 :][: len(outputs)].view(torch.uint8)


def require_groups_in_order(tensors: StoredTensors, name: str, inputs: int, group: int) -> None:
    """`name` gives each input's group, if there is such a tensor."""
    if name not in tensors:
        return
    place = tensors.claim(name, (inputs,), ID_DTYPES, "Store it as int32.")
    if isinstance(place.shard, ShapeOnlyFile):
        return
    groups = tensors.read_piece(name, None)
    # compressed-tensors fills one that it does not use with -1.
    if not (torch.equal(groups.long(), torch.arange(inputs) // (group or inputs)) or (groups == -1).all()):
        raise CheckpointError(
            f"In {place.shard.path}, {name} does not give the inputs to their groups in order, though the config says "
            "so. Use a checkpoint made without desc_act or actorder."
        )


def _swap(upper: Tensor, lower: Tensor, shift: int, mask: int) -> None:
    """Exchanges the masked bits of `lower` with those of `upper` that lie `shift` higher."""
    differences = (upper >> shift).bitwise_xor_(lower).bitwise_and_(mask)
    lower ^= differences
    upper ^= differences.bitwise_left_shift_(shift)

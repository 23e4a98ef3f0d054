"""The paged KV cache, RoPE, and attention over that cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from surefoot.host.torch_threads import single_threaded
from surefoot.ops.input_batch import InputBatch, request_spans


class AttentionMask(NamedTuple):
    causal: bool  # If not, a query sees up to the last token of its request in this step.
    window: int | None  # A query sees only the keys less than this far from it.
    # For each token, the position of the last key that it sees, whatever the other two say. They never fall.
    last_keys: Tensor | None = None


CAUSAL = AttentionMask(causal=True, window=None)
FP8_CODES = torch.uint8  # The dtype of an FP8 KV cache. Not every device or library knows e4m3.
FP8_SCALES = torch.bfloat16


class HeadNorms(NamedTuple):
    """The RMS norm of each head, as `head_rms_norm` takes it. Heads without a weight are left as they are."""

    epsilon: float
    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    value_weight: Tensor | None = None


class RelativeBias(NamedTuple):
    """Adds to each score its head's state dotted with the profiles at the key's distance. Both are float32.

    Past `log_floor`, the sum is then multiplied by 1 + log_alpha * ln((the query's position + 1) / log_floor).
    """

    states: Tensor  # [tokens, query heads * rank]
    profiles: Tensor  # [rank, extent]. The last column is for the query's own key. Keys that have none get no bias.
    log_floor: float = 1.0
    log_alpha: float = 0.0


@dataclass(frozen=True)
class KVCacheSpec:
    """What an attention layer keeps for each token."""

    heads: int
    head_dim: int
    latent: bool = False  # Whether the start of a key is also its value, so that the values have no columns.
    tokens_per_entry: int = 1  # An entry that stands for several tokens lies in the block of the last of them.
    sliding_window: int | None = None  # No layer reads a key this far behind its query, so older blocks are released.

    def entries(self, block_size: int) -> int:
        """In each block."""
        return -(-block_size // self.tokens_per_entry)

    @property
    def parts(self) -> int:
        return 1 if self.latent else 2

    def entry_bytes(self, dtype: torch.dtype) -> int:
        scale = FP8_SCALES.itemsize if dtype == FP8_CODES else 0
        return self.heads * self.parts * (self.head_dim * dtype.itemsize + scale)


@dataclass(frozen=True)
class KVCache:
    """Both are [blocks, entries, heads, head_dim], in the model's dtype or FP8_CODES. Strides are the backend's."""

    keys: Tensor
    values: Tensor
    block_size: int  # In tokens. Unless the cache is compressed, each has an entry.
    tokens_per_entry: int
    scales: Tensor | None = None  # Only in FP8: [blocks, entries, heads, the key's and then any value's].

    def write(self, place: tuple[Tensor, Tensor], *parts: Tensor) -> None:
        """The keys, and the values if it has any, to those blocks and entries."""
        for index, (held, given) in enumerate(zip((self.keys, self.values), parts, strict=False)):
            if self.scales is None:
                held[place] = given.to(held.dtype)
            else:
                held[place], self.scales[..., index][place] = to_fp8(given.float())

    def read(self, blocks: Tensor, values: bool = False) -> Tensor:
        """The blocks' keys or values, as float32 of [entries, heads, head_dim]."""
        held = (self.values if values else self.keys)[blocks]
        if self.scales is not None:
            held = held.view(torch.float8_e4m3fn).float() * self.scales[blocks][..., int(values), None].float()
        return held.flatten(0, 1).float()


def to_fp8(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Codes of e4m3, and a scale for each head that depends on nothing else. It takes the head's peak to 448.

    The codes stay among the normal numbers, which are cheap to widen. A head that is not finite has such a scale.
    """
    scales = (heads.abs().amax(-1) * (1 / 448)).clamp(min=2.0**-48).to(FP8_SCALES)
    magnitudes = (heads.abs() / scales.float()[..., None]).nan_to_num(0).clamp(2.0**-6, 448)
    return magnitudes.copysign(heads).to(torch.float8_e4m3fn).view(FP8_CODES), scales


class PagedAttentionOps(Protocol):
    def rope(self, heads: Tensor, rope_table: Tensor, step: InputBatch) -> None:
        """Rotates [tokens, heads, head_dim] in place as `rope_cache` does, for a layer that has no keys of its own."""
        live = int(step.live_tokens)
        rotate(heads[:live, :, : rope_table.shape[1]], rope_table[step.positions[:live], None], pairs=False)

    def rope_cache(
        self, qkv: Tensor, rope_table: Tensor | None, cache: KVCache, step: InputBatch, norms: HeadNorms | None = None
    ) -> None:
        """Norms the heads and rotates queries and keys in place, and writes keys and values to their slots.

        A table narrower than a head rotates only the start of it. Without one, nothing is rotated.
        """
        live = int(step.live_tokens)
        cached_heads, head_dim = cache.keys.shape[2:]
        heads = torch.unflatten(qkv[:live], 1, (-1, head_dim))
        if norms:
            for own, weight in zip(heads.tensor_split([-2 * cached_heads, -cached_heads], 1), norms[1:], strict=True):
                if weight is not None:
                    own[:] = rms_norm(own, weight.shape, weight, norms.epsilon)
        if rope_table is not None:
            angles = rope_table[step.positions[:live], None]
            rotate(heads[:, :-cached_heads, : rope_table.shape[1]], angles, pairs=False)
        write_slots(cache, step.slots[:live], *heads[:, -2 * cached_heads :].chunk(2, dim=1))

    def paged_attention(
        self,
        queries: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        mask: AttentionMask,
        out: Tensor,
        bias: RelativeBias | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Every key comes from the cache, this step's too.

        `sinks` has a score for each query head, which takes part in the softmax and has no value.
        """
        block_size, positions = cache.keys.shape[1], step.positions.tolist()
        with single_threaded():
            for row, tokens in request_spans(step):
                first = max(0, positions[tokens[0]] - mask.window + 1) // block_size if mask.window else 0
                ends = step.positions if mask.last_keys is None else mask.last_keys
                blocks = block_table[row, first : int(ends[tokens.start : tokens.stop].max()) // block_size + 1]
                keys, values = cache.read(blocks), cache.read(blocks, values=True)
                for token in tokens:
                    position, reach = positions[token], mask.window or len(keys)
                    last = min(position if mask.causal else positions[tokens[-1]], position + reach - 1)
                    last = last if mask.last_keys is None else int(mask.last_keys[token])
                    seen = slice(max(0, position - reach + 1), last + 1)
                    gain, biases = _bias_terms(bias, token, position, seen) if bias else (1.0, None)
                    held = slice(seen.start - first * block_size, seen.stop - first * block_size)
                    out[token] = attend(queries[token], keys[held], values[held], scale * gain, biases, sinks)


def write_slots(cache: KVCache, slots: Tensor, *parts: Tensor) -> None:
    """As `KVCache.write`, leaving out the rows whose slot is NO_SLOT."""
    written, block_size = slots >= 0, cache.keys.shape[1]
    cache.write((slots[written] // block_size, slots[written] % block_size), *(part[written] for part in parts))


def rotate(heads: Tensor, angles: Tensor, pairs: bool) -> None:
    cosines, sines = angles.chunk(2, dim=2)
    first, second = (heads[..., 0::2], heads[..., 1::2]) if pairs else heads.chunk(2, dim=2)
    first[:], second[:] = first * cosines - second * sines, second * cosines + first * sines


def attend(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, biases: Tensor | None = None, sinks: Tensor | None = None
) -> Tensor:
    # Fresh copies, as torch's bits also vary with strides and alignment.
    keys, values = (part.transpose(0, 1).clone(memory_format=torch.contiguous_format) for part in (keys, values))
    groups = (query.float() * scale).view(len(keys), -1, keys.shape[2])
    scores = groups @ keys.transpose(1, 2)
    if biases is not None:
        scores += biases.view(scores.shape)
    if sinks is None:
        return (scores.softmax(dim=2) @ values).flatten()
    weights = torch.cat([scores, sinks.view(len(keys), -1, 1)], dim=2).softmax(dim=2)
    return (weights[..., :-1].contiguous() @ values).flatten()


def _bias_terms(bias: RelativeBias, token: int, position: int, seen: slice) -> tuple[float, Tensor]:
    """The gain on the token's scores, and its biases of [heads, keys], which have that gain already."""
    rank, extent = bias.profiles.shape
    gain = 1 + bias.log_alpha * math.log(max(1, (position + 1) / bias.log_floor))
    columns = torch.arange(seen.start, seen.stop, device=bias.profiles.device) + (extent - 1 - position)
    profiles = bias.profiles[:, columns.clamp(0, extent - 1)] * ((columns >= 0) & (columns < extent))
    return gain, (bias.states[token] * gain).view(-1, rank) @ profiles

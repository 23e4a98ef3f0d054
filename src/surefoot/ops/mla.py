"""Multi-head latent attention in its absorbed form: all heads share one cached entry for each token."""

from typing import Protocol

import torch
from torch import Tensor

from surefoot.host.torch_threads import single_threaded
from surefoot.ops.input_batch import InputBatch, request_spans
from surefoot.ops.paged_attention import KVCache, attend, rotate, write_slots


class MLAOps(Protocol):
    def mla_rope_cache(
        self,
        queries: Tensor,
        entries: Tensor,
        rope_table: Tensor | None,
        pairs: bool,
        cache: KVCache,
        step: InputBatch,
    ) -> None:
        """Rotates [tokens, heads, width] and the end of each entry in place, and writes the entries to their slots.

        It rotates adjacent `pairs`, or else the two halves. Without a table it only writes.
        """
        live = int(step.live_tokens)
        if rope_table is not None:
            for heads in (queries[:live], entries[:live, None, -queries.shape[2] :]):
                rotate(heads, rope_table[step.positions[:live], None], pairs)
        write_slots(cache, step.slots[:live], entries[:live, None])

    def mla_attention(
        self,
        absorbed: Tensor,
        rotated: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        """Causal. A head's query is its `absorbed` and its `rotated` part, and `out` is shaped as `absorbed` is."""
        block_size, positions = cache.keys.shape[1], step.positions.tolist()
        with single_threaded():
            for row, tokens in request_spans(step):
                keys = cache.read(block_table[row, : positions[tokens[-1]] // block_size + 1])
                for token in tokens:
                    query, seen = torch.cat([absorbed[token], rotated[token]], 1), keys[: positions[token] + 1]
                    out[token] = attend(query, seen, seen[..., : out.shape[2]], scale).view(out.shape[1:])

"""The ops of latent attention."""

import torch
from torch import Tensor

from surefoot.host.torch_threads import single_threaded
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import KVCache
from surefoot.ops.reference.attention_ops import attend, request_spans, rotate


class LatentOps:
    def mla_rope_cache(
        self,
        queries: Tensor,
        entries: Tensor,
        rope_table: Tensor | None,
        pairs: bool,
        cache: KVCache,
        step: InputBatch,
    ) -> None:
        live, block_size = int(step.live_tokens), cache.keys.shape[1]
        if rope_table is not None:
            for heads in (queries[:live], entries[:live, None, -queries.shape[2] :]):
                rotate(heads, rope_table[step.positions[:live], None], pairs)
        written = step.slots[:live] >= 0
        slots = step.slots[:live][written]
        cache.keys[slots // block_size, slots % block_size, 0] = entries[:live][written].to(cache.keys.dtype)

    def mla_attention(
        self,
        folded: Tensor,
        rotated: Tensor,
        cache: KVCache,
        step: InputBatch,
        block_table: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        """Row-invariant, as `paged_attention` is."""
        block_size, positions = cache.keys.shape[1], step.positions.tolist()
        with single_threaded():
            for row, tokens in request_spans(step):
                keys = cache.keys[block_table[row, : positions[tokens[-1]] // block_size + 1]].flatten(0, 1).float()
                for token in tokens:
                    query, seen = torch.cat([folded[token], rotated[token]], 1), keys[: positions[token] + 1]
                    out[token] = attend(query, seen, seen[..., : out.shape[2]], scale).view(out.shape[1:])

"""Launches the kernels that move the embeddings of audio."""

from torch import Tensor
from triton import cdiv

from surefoot.backends.cuda.kernels import audio
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import KVCache

_BLOCK = 256


class AudioOps(Launcher):
    def store_mm_embeddings(self, embeddings: Tensor, slots: Tensor, cache: KVCache) -> None:
        blocks, block_size, _, width = cache.keys.shape
        require_shape("embeddings", embeddings, len(slots), width)
        self._launch_on_rows(
            audio.store_audio,
            embeddings,
            embeddings=embeddings,
            slots=slots,
            keys=cache.keys,
            cache_slots=blocks * block_size,
        )

    def merge_mm_embeddings(
        self, cache: KVCache, step: InputBatch, audio_ends: Tensor, audio_token: int, out: Tensor
    ) -> None:
        blocks, block_size, _, width = cache.keys.shape
        require_shape("out", out, len(step.token_ids), width)
        grid = (len(step.request_rows), cdiv(width, _BLOCK))
        sizes = {"cache_slots": blocks * block_size, "table_rows": len(audio_ends), "WIDTH": width, "BLOCK": _BLOCK}
        self._launch(
            audio.embed_audio, grid, cache, step, audio_ends=audio_ends, audio_token=audio_token, out=out, **sizes
        )

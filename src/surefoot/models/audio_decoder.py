"""A decoder that also takes audio."""

from collections.abc import Callable

from torch import Tensor

from surefoot.layers.audio_encoder import AudioEncoder, Projector
from surefoot.layers.config import DecoderConfig
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.decoder import Decoder, DecoderLayer
from surefoot.ops.paged_attention import KVCacheSpec


class AudioDecoder(Decoder):
    """The embeddings of audio are kept in a cache of their own, at their tokens' slots.

    They therefore last as long as those tokens' keys: across chunks and prefix hits, and for a drafter that lags.
    """

    def __init__(
        self,
        scope: Scope,
        config: DecoderConfig,
        build_layer: Callable[[Scope, int], DecoderLayer],
        encoder: AudioEncoder,
        projector: Projector,
    ) -> None:
        super().__init__(scope, config, build_layer)
        self.encoder = encoder
        self.projector = projector
        self.audio_cache = scope.cache(KVCacheSpec(1, config.hidden_size, latent=True))

    def embed_audio(self, embeddings: Tensor, audio_ends: Tensor, step: Step) -> None:
        cache, _, batch = step.kv_caches[self.audio_cache]
        step.ops.merge_mm_embeddings(cache, batch, audio_ends, self.encoder.config.token_id, embeddings)

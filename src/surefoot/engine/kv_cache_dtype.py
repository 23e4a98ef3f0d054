"""Which layers `--kv-cache-dtype fp8` applies to."""

import logging

from surefoot.distributed.sharding import Ranks
from surefoot.ops.needs import Needs

_log = logging.getLogger(__name__)

# e4m3 has three bits of mantissa. Beside a bias of this size, as some layers of Qwen2 have, they keep too little of the
# part of a key that depends on its token.
_LARGEST_KEY_BIAS = 32


def choose_fp8_caches(name: str, needs: Needs, ranks: Ranks) -> None:
    """Fills `needs.fp8_caches`, alike on every rank and for any number of them, and says what it has left out."""
    candidates = needs.fp8_candidates
    own = [index for index, bias in candidates.items() if bias is not None and (bias.abs() > _LARGEST_KEY_BIAS).any()]
    biased = set().union(*ranks.exchange(own))
    needs.fp8_caches.update(candidates.keys() - biased)
    if biased:
        _log.warning(
            "%s: %d of %d attention layers keep their KV cache in the model's dtype, as their keys have a bias too "
            "large for FP8.",
            *(name, len(biased), len(candidates)),
        )
    if not candidates:
        _log.warning(
            "%s: kv_cache_dtype fp8 has no effect. It applies to full and sliding-window attention and to MLA, "
            "and this model has none of them.",
            name,
        )

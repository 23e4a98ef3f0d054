"""The promise, for every registered family."""

import pytest

from support.engines import MODES, PATHS, crowd, engine_for, hold_device_for_two_steps, paths_taken, play, reference
from support.families import tiny_family
from surefoot.models.registry import ARCHITECTURES

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "cudagraph_capture_sizes": [4, 28]}

# Each is wired as another architecture is, so one mode will do.
RENAMED = (
    *(f"{name}ForCausalLM" for name in ("Gemma4Unified", "Qwen3_5", "Qwen3_5Moe", "Inkling")),
    *(f"{name}ForConditionalGeneration" for name in ("Gemma3", "Gemma4Unified", "Mistral3", "SmolVLM")),
)
CASES = [(name, mode) for name in ARCHITECTURES for mode in (MODES[-1:] if name in RENAMED else MODES)]

pytestmark = pytest.mark.parametrize(("architecture", "mode"), CASES)


@pytest.mark.parametrize("depth", [1, 2])
def test_four_concurrent_requests(architecture, mode, depth):
    model = tiny_family(architecture)
    with engine_for(model, mode, async_scheduling=depth == 2, **SMALL) as engine:
        hold_device_for_two_steps(engine)
        assert play(engine, crowd(4)) == reference(model, crowd(4))
        assert paths_taken(engine) == PATHS[mode]
        counters = engine.stats().counters
    assert counters.batched_steps > 10 and counters.chunked_prefills > 0
    assert (counters.overlapped_steps > 0) == (depth == 2)


def test_drafting_for_itself(architecture, mode):
    model = tiny_family(architecture)
    drafter = {"model": model, "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    with engine_for(model, mode, speculative_config=drafter, **SMALL) as engine:
        assert play(engine, crowd(4)) == reference(model, crowd(4))
        assert paths_taken(engine) == paths_taken(engine, "drafter") == PATHS[mode]
        acceptance = engine.stats().acceptance
    assert acceptance.accepted_tokens == acceptance.draft_tokens > 30

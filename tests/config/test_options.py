import pytest

from support.engines import engine_for
from surefoot import LLM, ConfigError
from surefoot.config.options import EngineOptions
from surefoot.host import machine


def ngram(**keys):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3} | keys}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_num_seq": 4}, "'max_num_seq' is not supported. Did you mean max_num_seqs"),
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer from 1"),
        ({"max_num_seqs": True}, "max_num_seqs must be an integer"),
        ({"enforce_eager": "no"}, "true or false"),
        ({"block_size": 24}, "a multiple of 16"),
        ({"device": "tpu"}, "one of auto, cpu, cuda"),
        ({"load_format": "pt"}, "load_format=pt is refused. Only safetensors"),
        ({"load_format": "zip"}, "one of auto, dummy"),
        ({"gpu_memory_utilization": 1.5}, "above 0 and at most 1"),
        ({"dtype": "int8"}, "one of auto, bfloat16, float16, float32"),
        ({"attention_backend": "fast"}, "one of native, torch"),
        ({"compilation_config": {"cudagraph_mode": "HALF"}}, "NONE, PIECEWISE, FULL, FULL_DECODE_ONLY, FULL_AND_P"),
        ({"compilation_config": '{"cudagraph_mode": '}, "not valid JSON.*keys cudagraph_mode"),
        ({"compilation_config": "[" * 100_000}, "not valid JSON"),
        ({"compilation_config": "[3]"}, "must be a JSON object"),
        ({"cudagraph_capture_sizes": []}, "is empty. Give token counts of 1 or more"),
        ({"cudagraph_capture_sizes": [4, -1]}, "at least 1, not -1"),
        ({"cudagraph_capture_sizes": [8], "max_cudagraph_capture_size": 4}, "above max_cudagraph_capture_size"),
        ({"cudagraph_capture_sizes": [8], "compilation_config": {"cudagraph_capture_sizes": [4]}}, "Give it once"),
        (ngram(method="psychic"), "one of .*ngram.*, not 'psychic'"),
        (ngram(num_speculative_token=1), "Did you mean num_speculative_tokens"),
        ({"dtype": "half", "kv_cache_dtype": "bfloat16"}, "can only be the model's dtype, float16"),
        (ngram(num_speculative_tokens=0), "from 1 to 31, not 0"),
        (ngram(num_speculative_tokens=32), "from 1 to 31, not 32"),
        (ngram(prompt_lookup_min=5, prompt_lookup_max=4), "prompt_lookup_max must be an integer from 5"),
        (ngram(model="other"), "ngram has no use for speculative_config's model"),
        (ngram(method="draft_model"), "needs speculative_config's model"),
    ],
)
def test_bad_options_are_refused_before_anything_loads(flags, message):
    with pytest.raises(ConfigError, match=message):
        LLM("no/such-model", **flags)


def test_compiler_settings_are_said_to_have_no_effect(caplog, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    options = EngineOptions.from_keywords(
        "m", {"compilation_config": '{"mode": 0, "splitting_ops": ["a"], "cudagraph_mode": "piecewise"}'}
    )
    assert options.graphs.mode == "PIECEWISE"
    assert [message.partition(". Surefoot has no compiler")[0] for message in caplog.messages] == [
        "No effect: compilation_config.mode=0, compilation_config.splitting_ops",
        "No effect: VLLM_USE_BREAKABLE_CUDAGRAPH",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_len": 513}, "has only 512 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 6}, "holds 96 tokens, too few for a request of 100"),
        ({"kv_cache_dtype": "float16"}, "kv_cache_dtype is float16, but it can only be the model's dtype"),
        ({"kv_cache_memory_bytes": 10}, "holds 0 tokens"),
        ({"kv_cache_memory_bytes": 1 << 50}, "the weights leave"),
    ],
)
def test_sizes_that_do_not_fit(tiny, flags, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **flags)


@pytest.mark.cpu_backend
def test_a_model_too_big_for_memory(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 1000)
    with pytest.raises(ConfigError, match=r"need .* of memory, and 0.00 GiB is available"):
        LLM(tiny)


def test_a_small_cache_shortens_the_default_context_and_says_so(tiny, caplog):
    with engine_for(tiny, kv_cache_memory_bytes=3 * 16 * 256) as engine:
        assert engine.info.max_model_len == 48
    assert "the context is limited to that" in caplog.text

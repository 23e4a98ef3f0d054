"""The table of vLLM's flags, as `LLM` and the docs see it. To write the table of docs/vllm-flags.md anew:

python tests/config/test_vllm_flags.py
"""

import pickle
import re
from pathlib import Path

import pytest

from surefoot import ConfigError
from surefoot.cli.app import build_parser
from surefoot.config.options import EngineOptions
from surefoot.config.vllm_flags import KINDS, ROWS, Effect, When, harmless_values

PAGE = Path(__file__).parents[2] / "docs" / "vllm-flags.md"
TITLES = {Effect.ALREADY: "Already so", Effect.NONE: "No effect", Effect.REFUSED: "Refused"}
PLAIN = EngineOptions(model="m")


def test_the_keywords_of_lm_eval_and_of_trl_are_taken_and_the_idle_ones_named_once(caplog):
    keywords = {"gpu_memory_utilization": 0.9, "revision": None, "dtype": "auto", "tokenizer": None, "seed": 1234}
    keywords |= {"tokenizer_mode": "auto", "tokenizer_revision": None, "swap_space": 4, "quantization": None}
    keywords |= {"distributed_executor_backend": "external_launcher", "model_impl": "vllm", "enable_sleep_mode": False}
    keywords |= {"disable_log_stats": True, "served_model_name": "a", "cpu_offload_gb": 0.0, "offload_params": set()}
    assert EngineOptions.from_keywords("m", keywords) == EngineOptions(model="m", gpu_memory_utilization=0.9, seed=1234)
    assert [message.partition(". ")[0] for message in caplog.messages] == [
        "No effect: swap_space=4",
        "No effect: distributed_executor_backend=external_launcher",
        "No effect: disable_log_stats=True, served_model_name=a",
    ]


@pytest.mark.parametrize(
    ("keywords", "effect"),
    [
        ({"enable_chunked_prefill": True}, Effect.ALREADY),
        ({"enable_chunked_prefill": False}, Effect.NONE),
        ({"attention_backend": "flashinfer"}, Effect.NONE),
        ({"attention_backend": "TURBOQUANT"}, Effect.REFUSED),
        ({"trust_remote_code": True}, Effect.NONE),
        ({"block_size": 1}, Effect.NONE),
        ({"load_format": "safetensors"}, Effect.ALREADY),
        ({"load_format": "runai_streamer"}, Effect.NONE),
        ({"load_format": "runai_streamer_sharded"}, Effect.REFUSED),
        ({"quantization": "compressed-tensors"}, Effect.NONE),
        ({"quantization": "awq_marlin"}, Effect.NONE),
        ({"quantization": "modelopt_fp4"}, Effect.REFUSED),
        ({"kv_cache_dtype": "fp8_e5m2"}, Effect.REFUSED),
        ({"kv_cache_dtype_skip_layers": ["0"]}, Effect.NONE),
        ({"kv_cache_dtype_skip_layers": ["0"], "kv_cache_dtype": "fp8"}, Effect.REFUSED),
        ({"mamba_ssm_cache_dtype": "float32"}, Effect.ALREADY),
        ({"mamba_ssm_cache_dtype": "float16"}, Effect.REFUSED),
        ({"headless": True}, Effect.REFUSED),
        ({"headless": True, "node_rank": 1, "nnodes": 2, "tensor_parallel_size": 2}, Effect.ALREADY),
        ({"distributed_executor_backend": "mp", "tensor_parallel_size": 2}, Effect.ALREADY),
        ({"distributed_executor_backend": "ray", "tensor_parallel_size": 2}, Effect.REFUSED),
        ({"enable_expert_parallel": True}, Effect.NONE),
        ({"pipeline_parallel_size": 1}, Effect.ALREADY),
        ({"pipeline_parallel_size": 2}, Effect.REFUSED),
        ({"data_parallel_size": 2, "data_parallel_size_local": 2}, Effect.NONE),
        ({"data_parallel_size": 2, "data_parallel_size_local": 1}, Effect.REFUSED),
        ({"data_parallel_size": 2, "data_parallel_size_local": 1, "data_parallel_backend": "ray"}, Effect.NONE),
        ({"enable_scale_out": True}, Effect.NONE),
        ({"attention_config": {"backend": "FLASH_ATTN"}}, Effect.NONE),
        ({"attention_config": '{"use_prefill_query_quantization": true}'}, Effect.NONE),
        ({"attention_config": '{"use_fp4_indexer_cache": true}'}, Effect.REFUSED),
        ({"attention_config": "fast"}, Effect.REFUSED),
        ({"structured_outputs_config": {"backend": "xgrammar"}}, Effect.NONE),
        ({"structured_outputs_config": {"disable_any_whitespace": True}}, Effect.REFUSED),
        ({"limit_mm_per_prompt": {"video": 0}}, Effect.ALREADY),
        ({"limit_mm_per_prompt": {"image": 4, "video": 1}}, Effect.NONE),
        ({"enable_tower_connector_lora": True}, Effect.ALREADY),
        ({"enable_tower_connector_lora": False}, Effect.NONE),
        ({"speculative_config": {"method": "ngram", "quantization": "int4"}}, Effect.NONE),
        ({"speculative_config": {"method": "ngram", "draft_sample_method": "probabilistic"}}, Effect.NONE),
        ({"speculative_config": {"method": "ngram", "rejection_sample_method": "synthetic"}}, Effect.REFUSED),
        ({"spec_method": "ngram", "speculative_config": {"method": "dflash", "model": "d"}}, Effect.REFUSED),
    ],
)
def test_the_effect_depends_on_the_value(keywords, effect):
    options, notes = EngineOptions.review("m", keywords)
    assert [note.effect for note in notes] == [effect]
    assert (options is None) == (effect is Effect.REFUSED)


def test_a_drafter_that_is_lacking_is_left_out_with_one_warning(caplog):
    config = {"method": "medusa", "model": "d", "num_speculative_tokens": 99, "draft_tensor_parallel_size": 1}
    assert EngineOptions.from_keywords("m", {"speculative_config": config}) == PLAIN
    (message,) = caplog.messages
    assert "speculative_config.method=medusa" in message and "The replies are the same" in message


def test_every_bad_keyword_is_in_the_one_error():
    keywords = {"max_num_seq": 1, "kv_cache_dtype": "nvfp4", "max_loras": 0, "dtype": "int8", "spec_method": "psychic"}
    with pytest.raises(ConfigError) as error:
        EngineOptions.from_keywords("m", keywords)
    starts = [
        "The option 'max_num_seq'",
        "kv_cache_dtype=nvfp4 is",
        "dtype must",
        "max_loras must",
        "speculative_config",
    ]
    lines = str(pickle.loads(pickle.dumps(error.value))).splitlines()
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def flags_that_serve_lacks():
    return build_parser().parse_args(["serve", "m"]).vllm_flags


def test_each_flag_of_the_table_is_judged_alike_on_the_command_line_and_as_a_keyword():
    parser = build_parser()
    values = {bool: ([], True), list: (["a", "b"], ["a", "b"]), dict: (['{"a": 1}'], {"a": 1}), str: (["7"], 7)}
    for name in flags_that_serve_lacks():
        words, value = values[KINDS[name]]
        notes = parser.parse_args(["serve", "m", "--dry-run", f"--{name}", *words]).review.notes
        assert len(notes) == 1 and notes == EngineOptions.review("m", {name: value})[1]


def entry_text(name, entry):
    flag, dot, key = name.partition(".")
    text = f"`--{flag.replace('_', '-')}{dot}{key}`"
    if isinstance(entry, When):
        return f"{text} {entry.label}"
    if entry is True:
        return text.replace("--", "--no-")
    values = [f"`{value}`" for value in harmless_values(entry) if value is not False]
    return f"{text} (unless {', '.join(values)})" if values else text


def tables():
    lacking, sections = flags_that_serve_lacks(), []
    for effect, title in TITLES.items():
        lines = [f"## {title}", "", "| Flags | Why |", "|---|---|"]
        for row in (row for row in ROWS if row.effect is effect):
            is_for_python = "`surefoot serve`" in row.reason
            listed = [
                entry_text(name, entry)
                for name, entry in row.flags.items()
                if name in lacking or "." in name or isinstance(entry, When) or is_for_python
            ]
            reason = re.sub(r"--[a-z-]+", r"`\g<0>`", row.reason)
            lines += [f"| {'; '.join(listed)} | {reason} |"] * bool(listed)
        sections.append("\n".join(lines))
    return "\n\n".join(sections) + "\n"


def with_tables(page):
    return page[: page.index("## Already so")] + tables()


def test_the_docs_are_the_table():
    assert PAGE.read_text() == with_tables(PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))

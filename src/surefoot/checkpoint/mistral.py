"""Mistral's own files, params.json and consolidated weights, read as those of transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from surefoot.checkpoint.checksums import ReadLog
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.quant_methods import QuantMethod
from surefoot.checkpoint.safetensors_file import SafetensorsFile, ShapeOnlyFile
from surefoot.checkpoint.weights import Weights, WeightsMapper
from surefoot.quantization.matrix import Matrix
from surefoot.quantization.shape_only import rows_of

PARAMS = "params.json"
CONSOLIDATED = ("consolidated.safetensors", "consolidated.safetensors.index.json")

_SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
}
_ORIGINAL = "original_max_position_embeddings"
_USUAL_POSITIONS = 128_000  # As in vLLM. Most of the files state none.
_NAMES = WeightsMapper(
    (r"^(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\.", r"model.vision_tower.\1."),
    (r"^tok_embeddings\.", "model.embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"^(layers|norm)\.", r"model.\1."),
    (r"\.attention\.w([qkvo])\.", r".self_attn.\1_proj."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.feed_forward\.", ".mlp."),
)


def read_params(path: Path) -> dict[str, Any]:
    """The config.json that says the same. Keys that are not known here pass into it as they are."""
    params = Config.read(path).without("vision_encoder")
    params.require("model_type", "transformer")
    params.require("activation", "silu")
    params.require("causal", True)
    params.require("use_biases", False)
    for name in ("quantization", "qk_nope_head_dim", "kv_lora_rank", "ragged_attention", "ada_rms_norm_t_cond"):
        params.refuse(name)
    params.section("multimodal").refuse("whisper_model_args")
    fields: dict[str, Any] = {
        **{ours: params.integer(theirs) for theirs, ours in _SIZES.items()},
        "head_dim": params.raw("head_dim"),
        "rms_norm_eps": params.number("norm_eps"),
        "tie_word_embeddings": params.flag("tied_embeddings", False),
        "max_position_embeddings": params.integer(
            params.spelling("max_position_embeddings", "max_seq_len"), _USUAL_POSITIONS
        ),
        "rope_parameters": _read_rope(params),
        "eos_token_id": 2,
    }
    fields |= _read_windows(params, fields["num_hidden_layers"])
    family = "Ministral3" if "llama_4_scaling_beta" in fields["rope_parameters"] else "Mistral"
    if moe := params.section("moe"):
        family = "Mixtral"
        params.refuse("llama_4_scaling")
        fields |= {name: moe.integer(name) for name in ("num_experts", "num_experts_per_tok")}
        if others := list(moe.unread()):
            raise moe.error(others[0].removeprefix("moe."), "but only Mixtral's experts are supported here.")
    unread = {name: value for name, value in params.fields.items() if name not in params.asked}
    return unread | fields | {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}


def _read_rope(params: Config) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_theta": params.number("rope_theta", 1e4)}
    if yarn := params.section("yarn"):
        rope |= {"rope_type": "yarn", "factor": yarn.number("factor"), _ORIGINAL: yarn.integer(_ORIGINAL)}
        rope |= {"beta_fast": yarn.number("beta", 32.0), "beta_slow": yarn.number("alpha", 1.0)}
        if not yarn.flag("apply_scale", True):
            rope["attention_factor"] = 1.0
    if scaling := params.section("llama_4_scaling"):
        scaling.require(_ORIGINAL, rope.setdefault(_ORIGINAL, scaling.integer(_ORIGINAL)))
        rope["llama_4_scaling_beta"] = scaling.number("beta", allow_zero=True)
    return rope


def _read_windows(params: Config, num_layers: int) -> dict[str, Any]:
    """A list is a pattern that repeats through the layers, in which null is full attention."""
    pattern = params.raw("sliding_window")
    if not isinstance(pattern, list):
        return {"sliding_window": pattern}
    windows = [window for window in pattern if window is not None]
    if not pattern or num_layers % len(pattern) or any(window != windows[0] for window in windows):
        raise params.error("sliding_window", f"but it must have one size, and repeat to {num_layers} layers.")
    kinds = ["full_attention" if window is None else "sliding_attention" for window in pattern]
    return {"sliding_window": next(iter(windows), None), "layer_types": kinds * (num_layers // len(pattern))}


def is_consolidated(shards: Sequence[SafetensorsFile | ShapeOnlyFile]) -> bool:
    """By the tensors and not by the files' names, which users change."""
    return any("layers.0.attention.wq.weight" in shard.tensors for shard in shards)


class ConsolidatedWeights(Weights):
    """RoPE rotates adjacent pairs in these, so the rows of each head of queries and keys are reordered into halves."""

    def __init__(
        self,
        model: str,
        shards: Sequence[SafetensorsFile | ShapeOnlyFile],
        method: QuantMethod | None,
        log: ReadLog,
        names: WeightsMapper,
        config: Config,
    ) -> None:
        super().__init__(model, shards, method, log, lambda stored: names(_NAMES(stored)))
        self._config = config

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        matrix = super().read_matrix(name, shape, rows, index)
        if not name.endswith((".q_proj.weight", ".k_proj.weight")):
            return matrix
        queries = self.places[name.replace(".k_proj.", ".q_proj.")].header.shape[0]
        pairs = queries // self._config.integer("num_attention_heads", 32) // 2
        order = torch.arange(len(matrix)).view(-1, pairs, 2).transpose(1, 2).flatten()
        return rows_of(matrix, order) if isinstance(matrix, torch.Tensor) else matrix[order]

"""Which keys each layer of a block drafter sees."""

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.configs.block import LayerMask
from surefoot.checkpoint.configs.layers import spelling

_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_native_masks(config: Config, num_layers: int) -> tuple[LayerMask, ...]:
    """Unless the config sets it for all layers, those that layer_types calls sliding are causal, and no others."""
    options = config.section("dflash_config")
    listed = _read_sliding(config, num_layers)
    field = spelling(options, "causal", "causal_head")
    causal = [config.flag("is_causal", options.flag(field, sliding)) for sliding in listed]
    windowed = [True] * num_layers if options.flag("use_swa", False) and not any(listed) else listed
    window = None
    if any(windowed):
        window = options.integer("swa_window_size") if "swa_window_size" in options else _read_window(config)
    return tuple(LayerMask(causal[index], window if windowed[index] else None) for index in range(num_layers))


def read_speculators_masks(layers: Config, num_layers: int, *, sliding_is_causal: bool) -> tuple[LayerMask, ...]:
    """A full layer is never causal in the library that trains these drafters."""
    return tuple(
        LayerMask(sliding_is_causal, _read_window(layers)) if sliding else LayerMask(False, None)
        for sliding in _read_sliding(layers, num_layers)
    )


def _read_sliding(layers: Config, num_layers: int) -> list[bool]:
    types = layers.raw("layer_types")
    if types is None:
        enabled = layers.flag("use_sliding_window", False) and "sliding_window" in layers
        return [enabled and index >= layers.integer("max_window_layers", 28, minimum=0) for index in range(num_layers)]
    if not isinstance(types, list) or len(types) != num_layers or any(kind not in (_FULL, _SLIDING) for kind in types):
        raise layers.error(
            "layer_types", f"but it must list {_FULL} or {_SLIDING} for each of the {num_layers} layers. Fix the file."
        )
    return [kind == _SLIDING for kind in types]


def _read_window(layers: Config) -> int:
    # Without this flag transformers drops a Qwen3's window, so it is not known what the drafter was trained with.
    if not layers.flag("use_sliding_window", layers.text("model_type", "qwen3") != "qwen3"):
        raise layers.error("use_sliding_window", "but some layers have a sliding window. Set it to true.")
    return layers.integer("sliding_window")

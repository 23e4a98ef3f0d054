"""SmolLM3: a Llama in which some layers have no RoPE."""

from dataclasses import dataclass

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.attention import Attention
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.llama import LAYER_TYPES, LlamaConfig, describe_llama_like, read_windowed
from surefoot.models.registry import Family

_DEFAULTS = {
    **{"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16},
    **{"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
}


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LlamaConfig):
    nope_layers: frozenset[int] = frozenset()  # They go without RoPE.


def read_config(config: Config) -> SmolLM3Config:
    config = config.with_defaults(_DEFAULTS).with_nullable("num_key_value_heads", 4).without("max_window_layers")
    layers, interval = range(config.integer("num_hidden_layers")), config.integer("no_rope_layer_interval", 4)
    has_rope = [(index + 1) % interval for index in layers]
    if "no_rope_layers" in config:  # Despite its name, 1 is for a layer with RoPE.
        has_rope = config.integers("no_rope_layers", minimum=0)
        if len(has_rope) < len(layers):
            raise config.error("no_rope_layers", f"but there are {len(layers)} layers. Fix the file.")
    slides = config.flag("use_sliding_window", False)
    llama = read_windowed(config, kinds=[LAYER_TYPES[slides and not has_rope[index]] for index in layers])
    return SmolLM3Config(**vars(llama), nope_layers=frozenset(index for index in layers if not has_rope[index]))


def build(scope: Scope, config: SmolLM3Config) -> Decoder:
    rope, width = load_rope(scope, config.rope, config.head_dim), config.hidden_size

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        table = None if index in config.nope_layers else rope
        attention = Attention(layer / "self_attn", config.attention_in(index), width, table)
        return PreNormLayer(layer, config, attention, GatedMLP(layer / "mlp", config.mlp, width))

    return Decoder(scope, config, build_layer)


def from_gguf(gguf: Translation) -> None:
    describe_llama_like(gguf, "SmolLM3ForCausalLM", "smollm3")
    if has_rope := gguf.layer_flags("attention.rope_pattern"):
        gguf.config["no_rope_layers"] = list(map(int, has_rope))


SMOLLM3 = Family(read_config, build, ("smollm3",))

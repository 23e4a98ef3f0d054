"""The Qwen3 layers that DFlash, DFlash2 and the dense DSpark share."""

from torch import Tensor

from surefoot.layers.attention import ContextAttention
from surefoot.layers.linear import Linear, Part
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.models.dflash.config import BlockDrafterConfig, ConvolutionConfig, LayerMask
from surefoot.models.dflash.model import Backbone
from surefoot.ops.paged_attention import AttentionMask


class Convolved:
    def __init__(
        self, scope: Scope, config: ConvolutionConfig, width: int, block_rows: int, sublayer: Sublayer
    ) -> None:
        self.base_kernel = scope.constant(scope.read("base_kernel", (2, config.kernel_size, width)))
        outputs = 2 * config.kernel_size * (width // config.group_size)
        self.kernel_projection = Linear(scope, width, Part("kernel_projection", outputs))
        self._sublayer = sublayer
        self._block_rows = block_rows
        self._convolved = scope.scratch("convolved", width)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        before, after = self.kernel_projection(hidden, step).chunk(2, dim=1)
        convolved = step.scratch[self._convolved]
        step.ops.draft_block_conv(hidden, before, self.base_kernel[0], self._block_rows, convolved, step.live)
        result = self._sublayer(convolved, step)
        step.ops.draft_block_conv(result, after, self.base_kernel[1], self._block_rows, convolved, step.live)
        return convolved


class BlockLayer:
    def __init__(
        self, scope: Scope, config: BlockDrafterConfig, rope: Tensor, mask: LayerMask, block_rows: int
    ) -> None:
        decoder, width = config.decoder, config.decoder.hidden_size

        def convolved(name: str, sublayer: Sublayer) -> Sublayer:
            return (
                Convolved(scope / name, config.convolution, width, block_rows, sublayer)
                if config.convolution
                else sublayer
            )

        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, decoder.norm_eps)
        self.self_attn = ContextAttention(scope / "self_attn", decoder, rope, AttentionMask(mask.causal, mask.window))
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, decoder.norm_eps)
        self._attention = convolved("attention_conv", self.self_attn)
        self._mlp = convolved("mlp_conv", GatedMLP(scope / "mlp", width, decoder.intermediate_size, decoder.mlp_bias))

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        hidden = self._attention(self.input_layernorm(hidden, residual, step), step)
        return self._mlp(self.post_attention_layernorm(hidden, residual, step), step)


def dense_backbone(scope: Scope, config: BlockDrafterConfig, block_rows: int) -> Backbone:
    # A block may reach past the last position of the context.
    rope = load_rope(scope, config.decoder.rope, config.decoder.head_dim, block_rows)
    layers = [
        BlockLayer(scope / f"layers.{index}", config, rope, mask, block_rows) for index, mask in enumerate(config.masks)
    ]
    return Backbone([layer.self_attn for layer in layers], layers, Residual())

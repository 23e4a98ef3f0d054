"""DFlash2's convolution along a block, before and after a sublayer, with weights that depend on the input."""

from torch import Tensor

from surefoot.checkpoint.configs.block import ConvolutionConfig
from surefoot.layers.linear import Linear, Part
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer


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

"""Launches the kernels around a mixture of experts."""

from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda.kernels import experts
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.moe import Routing


class ExpertOps(Launcher):
    def moe_topk(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, chosen: Tensor, weights: Tensor, live: Tensor
    ) -> None:
        rows, count, choices = len(logits), logits.shape[1] - routing.always, chosen.shape[1] - routing.always
        require_shape("bias", bias, count)
        require_shape("weights", weights, *chosen.shape)
        if count % routing.groups or choices > count // routing.groups * min(routing.kept_groups, routing.groups):
            raise ValueError("routing must keep enough equal groups to choose from")
        tensors = {"logits": logits, "bias": bias, "chosen": chosen, "weights": weights, "live": live}
        options = {name.upper(): value for name, value in routing._asdict().items()} | {"SCORE": int(routing.score)}
        sizes = {"EXPERTS": count, "CHOICES": choices, "BLOCK": next_power_of_2(logits.shape[1])}
        self._launch(experts.route, (rows,), **tensors, **options, **sizes, scale=float(routing.scale), warps=1)

    def moe_sum(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        require_shape("parts", parts, len(out), weights.shape[1], out.shape[1])
        require_shape("weights", weights, len(out), parts.shape[1])
        require_shape("shared", shared, *out.shape)
        tensors = {"parts": parts, "weights": weights, "shared": shared, "out": out, "live": live}
        self._launch_on_rows(experts.mix, out, **tensors, PARTS=parts.shape[1])

"""A drafter's layer, run on many draft blocks of one sequence at once. Attributes have the published tensors' names."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

NORM_EPS = 1e-6
CONV_KERNEL_SIZE = 2


def conv_group_size(hidden_size: int) -> int:
    return math.gcd(hidden_size, 16)


@dataclass(frozen=True)
class Context:
    """What all the draft blocks share."""

    features: Tensor  # [positions, hidden_size]
    rope: Tensor  # [positions, head_dim]
    draft_block_rope: Tensor  # [draft blocks, rows, head_dim]
    mask: Tensor  # [draft blocks, 1, positions]: minus infinity from each draft block's anchor on


def _rotate(heads: Tensor, rope: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, -1), rope.unsqueeze(-2).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    """Every head has keys and values of its own: they are the only way in for what the target knows."""

    def __init__(self, hidden_size: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self._head_shape = (heads, head_dim)
        self.q_proj = nn.Linear(hidden_size, heads * head_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, heads * head_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, heads * head_dim, bias=False)
        self.o_proj = nn.Linear(heads * head_dim, hidden_size, bias=False)
        self.q_norm = nn.RMSNorm(head_dim, NORM_EPS)
        self.k_norm = nn.RMSNorm(head_dim, NORM_EPS)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        queries = self.q_norm(self.q_proj(hidden).unflatten(-1, self._head_shape))
        queries = _rotate(queries, context.draft_block_rope * self._head_shape[1] ** -0.5)
        keys, values = self._keys_and_values(context.features, context.rope)
        own_keys, own_values = self._keys_and_values(hidden, context.draft_block_rope)
        # b: draft block, r and s: its rows, p: a position of the context, h: head, d: channel
        scores = torch.einsum("brhd,phd->hbrp", queries, keys) + context.mask
        own_scores = torch.einsum("brhd,bshd->hbrs", queries, own_keys)
        all_probs = torch.cat([scores, own_scores], -1).softmax(-1)
        probs, own_probs = torch.split(all_probs, [len(keys), hidden.shape[1]], -1)
        mixed = torch.einsum("hbrp,phd->brhd", probs, values) + torch.einsum("hbrs,bshd->brhd", own_probs, own_values)
        return functional.linear(mixed.flatten(-2), self.o_proj.weight)

    def _keys_and_values(self, hidden: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.k_norm(self.k_proj(hidden).unflatten(-1, self._head_shape))
        return _rotate(keys, rope), self.v_proj(hidden).unflatten(-1, self._head_shape)


class GatedMLP(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, width, bias=False)
        self.up_proj = nn.Linear(hidden_size, width, bias=False)
        self.down_proj = nn.Linear(width, hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden), self.down_proj.weight)


class Convolution(nn.Module):
    """DFlash2's mixing of each row with the one before, on both sides of a sublayer. It starts as the identity."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self._group_size = conv_group_size(hidden_size)
        identity = torch.zeros(2, CONV_KERNEL_SIZE, hidden_size)
        identity[:, 0] = 1
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(hidden_size, identity.numel() // self._group_size, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, hidden: Tensor, sublayer: nn.Module, *arguments: Context) -> Tensor:
        by_group = self.kernel_projection(hidden).unflatten(-1, (2, CONV_KERNEL_SIZE, -1))
        before, after = (self.base_kernel + by_group.repeat_interleave(self._group_size, -1)).unbind(2)
        return _convolve(sublayer(_convolve(hidden, before), *arguments), after)


def _convolve(rows: Tensor, kernels: Tensor) -> Tensor:
    own, previous = kernels.unbind(2)
    return own * rows + previous * functional.pad(rows[:, :-1], (0, 0, 1, 0))


class Layer(nn.Module):
    def __init__(self, hidden_size: int, heads: int, head_dim: int, width: int, convolved: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(hidden_size, NORM_EPS)
        self.self_attn = Attention(hidden_size, heads, head_dim)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, NORM_EPS)
        self.mlp = GatedMLP(hidden_size, width)
        self.attention_conv = Convolution(hidden_size) if convolved else None
        self.mlp_conv = Convolution(hidden_size) if convolved else None

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        """`residual` is [draft blocks, rows, hidden_size]."""
        residual = residual + _apply(self.self_attn, self.attention_conv, self.input_layernorm(residual), context)
        return residual + _apply(self.mlp, self.mlp_conv, self.post_attention_layernorm(residual))


def _apply(sublayer: nn.Module, convolution: Convolution | None, hidden: Tensor, *arguments: Context) -> Tensor:
    output: Tensor = convolution(hidden, sublayer, *arguments) if convolution else sublayer(hidden, *arguments)
    return output

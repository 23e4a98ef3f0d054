"""What a device must provide. Nothing above this package knows which device it has."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.backends.buffers import (
    AdaptedRows,
    AdapterStack,
    AttentionMask,
    BlockLayout,
    DeltaGates,
    DraftCursors,
    PagedCache,
    PagedCacheSpec,
    RequestTable,
    Routing,
    Samples,
    State,
    StateMarks,
    StepLayout,
    Weight,
)
from surefoot.errors import CaptureError


class Ops(Protocol):
    """Each op is queued on the stream or recorded, and writes into tensors that it is given.

    A row's result never depends on the other rows, their number or the threads. `live` is a tensor of one count,
    read when the op runs: the rows past it are padding. Activations are float32.
    """

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None: ...

    def linear(self, inputs: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, live: Tensor) -> None: ...

    def add_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        """Adds `hidden` into `residual`, and writes the RMS norm of the sum."""

    def head_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        """The RMS norm of each head, in place."""

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        """Their sum times `scale`. `out` may be one of them."""

    def gated_silu(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None: ...

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        """Multiplies in place by the sigmoid or the SiLU of `gates`, which may have just one column."""

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None: ...

    def rope_cache(self, qkv: Tensor, rope_table: Tensor, cache: PagedCache, step: StepLayout) -> None:
        """Rotates queries and keys in place, and writes keys and values to their slots.

        A table narrower than a head rotates only the start of it.
        """

    def attention(
        self,
        queries: Tensor,
        cache: PagedCache,
        step: StepLayout,
        block_table: Tensor,
        scale: float,
        mask: AttentionMask,
        out: Tensor,
    ) -> None:
        """Every key comes from the cache, this step's too."""

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, chosen: Tensor, weights: Tensor, live: Tensor
    ) -> None:
        """Writes each row's experts, the best first, and their weights. `bias` sways only the choice."""

    def grouped_linear(self, inputs: Tensor, stack: Weight, chosen: Tensor, out: Tensor, live: Tensor) -> None:
        """out[row, i] = stack[chosen[row, i]] @ inputs[row, i]. A matrix that no row chose is not read."""

    def mix(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        """`shared` plus each of [rows, parts, width] times its weight, in order."""

    def rope_latent(
        self, queries: Tensor, entries: Tensor, rope_table: Tensor, pairs: bool, cache: PagedCache, step: StepLayout
    ) -> None:
        """Rotates [tokens, heads, width] and the end of each entry in place, and writes the entries to their slots.

        It rotates adjacent `pairs`, or else the two halves.
        """

    def latent_attention(
        self,
        folded: Tensor,
        rotated: Tensor,
        cache: PagedCache,
        step: StepLayout,
        block_table: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        """Causal. A head's query is its `folded` and its `rotated` part, and `out` is shaped as `folded` is."""

    def mark_state(self, requests: RequestTable, step: StepLayout, marks: StateMarks, lag: int) -> None:
        """Lets the state take in this step's tokens, except drafts and the last `lag` tokens before them."""

    def causal_conv(self, inputs: Tensor, taps: Tensor, state: State, step: StepLayout, out: Tensor) -> None:
        """The SiLU of a convolution of each channel along the request. The last of `taps` is for the token itself."""

    def delta_rule(
        self, qkv: Tensor, gates: DeltaGates, key_dim: int, state: State, step: StepLayout, out: Tensor
    ) -> None:
        """The gated delta rule, token by token, with queries and keys normalised.

        The updates of unsettled tokens are kept aside, and the next step replays those that were accepted.
        """

    def token_requests(self, step: StepLayout, out: Tensor) -> None:
        """Writes each live token's row in the request table."""

    def adapt(
        self,
        inputs: Tensor | None,
        stack: AdapterStack,
        rows: AdaptedRows,
        chosen: Tensor | None,
        out: Tensor,
        live: Tensor,
    ) -> None:
        """Adds the update of each row's adapter to what `grouped_linear` gave. Other rows are not touched.

        Without `chosen` there is one matrix. Without `inputs`, `chosen` has token ids, for which an input is one-hot.
        """

    def prepare(self, requests: RequestTable, step: StepLayout, block_size: int, slab_rows: int, verify: bool) -> None:
        """Lays the step out, padding included.

        Logits are wanted from each request's last token, and with `verify` also from the tokens before its drafts.
        """

    def sample(
        self,
        logits: Tensor,
        requests: RequestTable,
        logit_requests: Tensor,
        logit_positions: Tensor,
        samples: Samples,
        live: Tensor,
    ) -> None:
        """At a position inside the prompt it takes the token that is there, and so scores it."""

    def accept(self, requests: RequestTable, step: StepLayout, sampled: Tensor, outcomes: Tensor) -> None:
        """Appends each request's samples, going on to the next only while they equal its drafts."""

    def append_draft(self, requests: RequestTable, step: StepLayout, sampled: Tensor) -> None:
        """Appends each request's sample as a draft."""

    def ngram(self, requests: RequestTable, request_rows: Tensor, shortest: int, longest: int, num_drafts: int) -> None:
        """Drafts what followed the longest earlier match of each request's last tokens; of equals, the latest.

        A match of n tokens earns at most n + 1 drafts, unless n is `longest`.
        """

    def block_conv(
        self, inputs: Tensor, dynamic: Tensor, base: Tensor, block_rows: int, out: Tensor, live: Tensor
    ) -> None:
        """Causal within each block. A tap's weight is `base` [taps, width] plus `dynamic` [rows, taps * groups]."""

    def soft_cap(self, logits: Tensor, multiplier: float, cap: float, live: Tensor) -> None:
        """Multiplies in place, and then bounds by cap * tanh(x / cap) unless `cap` is 0."""

    def spread(self, logits: Tensor, token_ids: Tensor, out: Tensor, live: Tensor) -> None:
        """Puts the logits of a reduced vocabulary at their ids, and excludes the other tokens."""

    def select(
        self,
        logits: Tensor,
        projected: Tensor,
        previous: Tensor,
        predecessors: Weight,
        successors: Weight,
        top_k: int,
        live: Tensor,
    ) -> None:
        """Excludes all but the best `top_k`, and adds to those the score of following the previous token."""

    def prepare_blocks(
        self,
        requests: RequestTable,
        step: StepLayout,
        blocks: BlockLayout,
        block_size: int,
        mask_token: int,
        slab_blocks: int,
    ) -> None:
        """Lays out the newest token and masks, for each request that has room for a draft and slots for a block."""

    def extend_drafts(
        self,
        requests: RequestTable,
        cursors: DraftCursors,
        sampled: Tensor,
        confidence_logits: Tensor | None,
        live: Tensor,
    ) -> None:
        """Appends each block's sample as a draft, notes its survival, and moves the cursor on."""

    def share_drafts(self, requests: RequestTable, request_rows: Tensor, budget: Tensor) -> None:
        """Keeps the `budget` drafts with the best survival among all these requests."""


class Graph(Protocol):
    def __bool__(self) -> bool:
        """Whether anything was recorded."""


class Download(Protocol):
    def finished(self) -> bool: ...

    def wait(self) -> list[NDArray[Any]]:
        """Raises the error of anything that failed before the copy."""


class Backend(Protocol):
    device: torch.device
    description: str
    kernel_set: str  # What in the description can change a result's bits.
    commits_lazily: bool  # Whether memory that has not been written costs nothing.
    step_tokens: int  # The default for the most tokens in a step.
    records_torch_ops: bool  # Whether a capture takes in plain torch ops too.

    @property
    def ops(self) -> Ops: ...

    def available_bytes(self, utilization: float | None) -> int:
        """For weights, buffers and cache together."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def pack(self, matrix: Tensor, dtype: torch.dtype, bits: int | None = None) -> Weight:
        """Given `bits`, it is quantized to those, each output by itself, and `dtype` has no part."""

    def pack_stack(self, matrices: Iterable[Tensor], count: int, dtype: torch.dtype, bits: int | None = None) -> Weight:
        """Takes them one at a time, so that they need never be in memory together."""

    def paged_cache(self, spec: PagedCacheSpec, blocks: int, block_size: int, dtype: torch.dtype) -> PagedCache: ...

    def upload(self, destination: Tensor, values: NDArray[Any]) -> None:
        """Queues a copy of `values` as they are now into a contiguous tensor of their size."""

    def copy(self, destination: Tensor, source: Tensor) -> None:
        """Queues a copy between contiguous tensors on the device."""

    def download(self, sources: Sequence[Tensor]) -> Download:
        """Queues a copy of contiguous tensors to the host."""

    def run_eagerly(self, work: Callable[[], None]) -> None:
        """Has `work` run in the stream's order, with the ops and the plain torch that it calls."""

    def warm_up(self, work: Callable[[], None]) -> None:
        """Runs an eager step ahead of its capture, if this device needs that."""

    def begin_capture(self) -> None:
        """Ops are recorded from here on, and compute nothing."""

    def end_capture(self) -> Graph: ...

    def replay(self, graph: Graph) -> None: ...

    def synchronize(self) -> None:
        """Waits for all that is queued, and raises the error of what failed."""

    def drain(self) -> None:
        """Returns soon, with nothing running. What was queued may not have run, and any failure is forgotten."""

    def busy_seconds(self) -> float | None:
        """None if it is not measured."""

    def close(self) -> None: ...


def refusal_in_capture(action: str) -> CaptureError:
    return CaptureError(f"{action} was asked for during a capture, and a replay would not repeat it.")

"""Owns the request table, and writes a request into a row of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from surefoot.backends.interface import Backend
from surefoot.backends.token_masks import BAD_WORDS_ROOM, MOST_BIASES, MOST_STOPS, mask_bits
from surefoot.config.options import MAX_IMAGES
from surefoot.ops.image_positions import ImageSpan, ImageSpans
from surefoot.ops.input_batch import NO_TOKEN, RequestTable
from surefoot.ops.lookup import NO_OWNER
from surefoot.ops.lora import NO_LORA
from surefoot.sampling_params import MAX_LOGPROB_TOKEN_IDS

# A row's scalars lie side by side, so that one upload writes them all.
_INTEGERS = (
    *("num_tokens", "num_drafts", "num_looked_up", "draft_max_len", "prompt_len", "min_len", "max_len", "top_k"),
    *("num_logprobs", "seed_low", "seed_high", "num_biases", "num_stops", "masked", "bad_words_len"),
    *("num_prompt_logprobs", "lora", "feature_end", "num_images", "reply_owner", "logprob_flags"),
)
_FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_DRAFT_COUNTS = slice(_INTEGERS.index("num_drafts"), _INTEGERS.index("draft_max_len") + 1)


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    prompt_len: int
    max_len: int
    min_len: int = 0
    seed: int = 0  # 64 bits, unsigned.
    lora: int = NO_LORA  # Its slot.
    feature_end: int = 0  # The position after its last multimodal feature.
    images: Sequence[ImageSpan] = ()
    reply_owner: int = NO_OWNER
    top_k: int = 0
    num_logprobs: int = -1
    num_prompt_logprobs: int = -1
    logprob_flags: int = 0
    logprob_token_ids: Sequence[int] = ()
    masks_vary: bool = False  # Whether the host writes its masks anew for every sample.
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(frozen=True)
class RowContents:
    """A request as flat arrays."""

    scalars: NDArray[np.int32]
    tokens: NDArray[np.int32]
    logprob_token_ids: NDArray[np.int32]
    images: NDArray[np.int32]
    bias_ids: NDArray[np.int32]
    bias_values: NDArray[np.float32]
    stop_ids: NDArray[np.int32]
    bad_words: NDArray[np.int32]
    mask: NDArray[np.int32]  # Empty if every token is allowed.

    @property
    def num_logprobs(self) -> int:
        return int(self.scalars[_INTEGERS.index("num_logprobs")])

    @property
    def num_prompt_logprobs(self) -> int:
        return int(self.scalars[_INTEGERS.index("num_prompt_logprobs")])

    @classmethod
    def of(
        cls,
        tokens: Sequence[int],
        options: RowOptions,
        biases: Mapping[int, float] | None = None,
        stop_ids: Collection[int] = (),
        allowed: NDArray[np.bool_] | None = None,
        drafts: Sequence[int] = (),
        bad_words: Sequence[Sequence[int]] = (),
    ) -> "RowContents":
        mask = None if allowed is None else mask_bits(allowed)
        return RowRules.of(biases or {}, stop_ids, mask, bad_words).contents(tokens, options, drafts)


@dataclass(frozen=True)
class RowRules:
    """The arrays of `RowContents` that all the choices of a request share."""

    bias_ids: NDArray[np.int32]
    bias_values: NDArray[np.float32]
    stop_ids: NDArray[np.int32]
    bad_words: NDArray[np.int32]
    mask: NDArray[np.int32]

    @classmethod
    def of(
        cls,
        biases: Mapping[int, float],
        stop_ids: Collection[int],
        mask: NDArray[np.int32] | None,
        bad_words: Sequence[Sequence[int]],
    ) -> "RowRules":
        return cls(
            bias_ids=np.array(list(biases), np.int32),
            bias_values=np.array(list(biases.values()), np.float32),
            stop_ids=np.array(sorted(stop_ids), np.int32),
            bad_words=np.array([token for word in bad_words for token in (*reversed(word), NO_TOKEN)], np.int32),
            mask=np.zeros(0, np.int32) if mask is None else mask,
        )

    def contents(self, tokens: Sequence[int], options: RowOptions, drafts: Sequence[int] = ()) -> RowContents:
        values = vars(options) | {
            "num_tokens": len(tokens),
            "num_drafts": len(drafts),
            "num_looked_up": 0,
            "draft_max_len": options.max_len,
            "seed_low": options.seed,
            "seed_high": options.seed >> 32,
            "num_images": len(options.images),
            "num_biases": len(self.bias_ids),
            "num_stops": len(self.stop_ids),
            "bad_words_len": len(self.bad_words),
            "masked": len(self.mask) > 0 or options.masks_vary,
        }
        integers = np.array([values[name] & 0xFFFFFFFF for name in _INTEGERS], np.uint32)
        floats = np.array([values[name] for name in _FLOATS], np.float32)
        scalars = np.concatenate([integers.view(np.int32), floats.view(np.int32)])
        listed, images = np.array(options.logprob_token_ids, np.int32), np.array(options.images, np.int32).ravel()
        return RowContents(scalars, np.array([*tokens, *drafts], np.int32), listed, images, **vars(self))


class RowDrafts(NamedTuple):
    """The drafts of a row, behind its first `num_tokens`."""

    row: int
    num_tokens: int
    token_ids: list[int]
    looked_up: bool  # Otherwise they count as the model drafter's.
    draft_max_len: int


class RowMasks(NamedTuple):
    """For a row's next sample, and those after its drafts."""

    row: int
    masks: Sequence[NDArray[np.int32]]
    first: int = 0  # The number of drafts before the first of them.
    then_any: bool = False  # Whether every token is allowed at the positions after them.


class RequestRows:
    def __init__(
        self,
        backend: Backend,
        rows: int,
        max_len: int,
        max_blocks: int,
        vocab_size: int,
        num_drafts: int,
        looks_up: bool = False,
        has_window: bool = False,
    ) -> None:
        def integers(columns: int) -> torch.Tensor:
            return backend.zeros((rows, columns), torch.int32)

        self._backend = backend
        self._verified_positions = 1 + num_drafts
        self._any_token = np.full(-(-vocab_size // 32), -1, np.int32)
        self.scalars = integers(len(_INTEGERS) + len(_FLOATS))
        columns = dict(zip(_INTEGERS + _FLOATS, self.scalars.unbind(1), strict=True))
        columns |= {name: columns[name].view(torch.float32) for name in _FLOATS}
        num_prompt_logprobs = columns.pop("num_prompt_logprobs")
        self.lora_slots = columns.pop("lora")
        self.feature_ends = columns.pop("feature_end")
        self.images = ImageSpans(columns.pop("num_images"), integers(MAX_IMAGES * len(ImageSpan._fields)))
        self.table = RequestTable(
            tokens=integers(max_len),
            block_table=integers(max_blocks),
            bias_ids=integers(MOST_BIASES),
            bias_values=backend.zeros((rows, MOST_BIASES), torch.float32),
            survival=backend.zeros((rows, num_drafts), torch.float32),
            stop_ids=integers(MOST_STOPS),
            bad_words=integers(BAD_WORDS_ROOM),
            logprob_token_ids=integers(MAX_LOGPROB_TOKEN_IDS),
            masks=integers(self._verified_positions * len(self._any_token)),
            **columns,
        )
        # The same table, as the sampler reads it for a prompt, and as a model drafter does. Only a lookup limits that.
        self.prompt_logprobs_table = replace(self.table, num_logprobs=num_prompt_logprobs)
        self.drafting_table = replace(self.table, max_len=self.table.draft_max_len) if looks_up else self.table
        # And with the blocks of the sliding-window group. Those before a request's window are stale, and never read.
        self.window_table = replace(self.table, block_table=integers(max_blocks)) if has_window else None

    @staticmethod
    def drafts_in(row: int, scalars: NDArray[np.int32], first: int, tokens: NDArray[np.int32]) -> RowDrafts:
        """From a copy of a row's scalars, and of its tokens from position `first` on."""
        num_drafts, num_looked_up, draft_max_len = scalars[_DRAFT_COUNTS].tolist()
        length = int(scalars[_INTEGERS.index("num_tokens")])
        drafts = tokens[length - first :][: num_drafts or num_looked_up].tolist()
        return RowDrafts(row, length, drafts, num_drafts == 0, draft_max_len)

    def write(self, row: int, contents: RowContents) -> None:
        self._write(self.scalars, row, contents.scalars)
        self._write(self.table.tokens, row, contents.tokens)
        self._write(self.table.logprob_token_ids, row, contents.logprob_token_ids)
        self._write(self.images.spans, row, contents.images)
        self._write(self.table.bias_ids, row, contents.bias_ids)
        self._write(self.table.bias_values, row, contents.bias_values)
        self._write(self.table.stop_ids, row, contents.stop_ids)
        self._write(self.table.bad_words, row, contents.bad_words)
        self.write_masks(RowMasks(row, [contents.mask] * self._verified_positions))

    def write_masks(self, given: RowMasks) -> None:
        rest = (self._verified_positions - given.first - len(given.masks)) * given.then_any
        words = np.concatenate([*given.masks, *[self._any_token] * rest])
        self._write(self.table.masks, given.row, words, given.first * len(self._any_token))

    def write_drafts(self, drafts: RowDrafts) -> None:
        count = len(drafts.token_ids)
        counts = (0, count) if drafts.looked_up else (count, 0)
        self._write(self.table.tokens, drafts.row, np.array(drafts.token_ids, np.int32), drafts.num_tokens)
        self._write(self.scalars, drafts.row, np.array([*counts, drafts.draft_max_len], np.int32), _DRAFT_COUNTS.start)

    def write_blocks(self, row: int, first: int, blocks: NDArray[np.int32], windowed: bool = False) -> None:
        table = self.window_table if windowed else self.table
        assert table is not None
        self._write(table.block_table, row, blocks, first)

    def _write(self, matrix: torch.Tensor, row: int, values: NDArray[Any], first: int = 0) -> None:
        if len(values):
            self._backend.upload(matrix[row, first : first + len(values)], values)

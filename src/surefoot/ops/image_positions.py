"""Where a step's tokens lie in their prompts' images, for the decoders that treat those differently from text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.ops.input_batch import InputBatch, request_spans


class ImageSpan(NamedTuple):
    """An image's tokens in a prompt: a grid, row after row."""

    start: int
    end: int
    width: int
    rope_start: int  # M-RoPE's position for its first token.

    @property
    def rope_end(self) -> int:
        """Where the text after it resumes."""
        return self.rope_start + max(self.width, (self.end - self.start) // self.width)


@dataclass(frozen=True)
class ImageSpans:
    """A row for each request."""

    counts: Tensor
    spans: Tensor  # [rows, most images * the fields of an `ImageSpan`], in the order of their positions


class ImagePositionOps(Protocol):
    def mrope(
        self, step: InputBatch, images: ImageSpans, rope_table: Tensor, axes: Tensor, out: Tensor, rows: Tensor
    ) -> None:
        """Makes a table of RoPE with a row for each token, and numbers those `rows` as its positions.

        A token has a position in time, height and width, which are one for text. `axes` has that of each frequency.
        """
        columns = torch.arange(rope_table.shape[1], device=out.device)
        for token, position, _, span in _located(step, images):
            if span and position < span.end:
                own = [span.rope_start + offset for offset in (0, *divmod(position - span.start, span.width))]
            else:
                own = [position + (span.rope_end - span.end if span else 0)] * 3
            out[token], rows[token] = rope_table[own][axes.repeat(2), columns], token

    def image_last_keys(self, step: InputBatch, images: ImageSpans, out: Tensor) -> None:
        """The `last_keys` of a mask under which a token sees all of its image, as far as the step has it."""
        for token, position, last, span in _located(step, images):
            out[token] = min(span.end - 1, last) if span and position < span.end else position


def _located(step: InputBatch, images: ImageSpans) -> Iterator[tuple[int, int, int, ImageSpan | None]]:
    """Each token, its position, its request's last in the step, and the last image that starts at or before it."""
    positions = step.positions.tolist()
    for row, tokens in request_spans(step):
        listed = images.spans[row].view(-1, len(ImageSpan._fields))[: images.counts[row]]
        spans = [ImageSpan(*each) for each in reversed(listed.tolist())]
        for token in tokens:
            span = next((each for each in spans if each.start <= positions[token]), None)
            yield token, positions[token], positions[tokens[-1]], span

"""What a request gives back."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort"]
PackedLogprobs = tuple[bytes, bytes]  # The two arrays of a `FlatLogprobs`, as a message carries them.

_TEXT_PIECE_LENGTH = 1024


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the raw logits, unless the engine has another `logprobs_mode`."""

    logprob: float
    rank: int  # 1 is the likeliest.
    decoded_token: str


_Entry = TypeVar("_Entry", bound=dict[int, Logprob] | None)


class FlatLogprobs(Sequence[_Entry]):
    """Reads as a list of dicts, each made on access, and takes 8 bytes a logprob. A slice or a copy is a real list."""

    __slots__ = ("_ids", "_leading_none", "_listed", "_logprobs", "_token_text", "_width")

    def __init__(
        self,
        alternatives: int,
        token_text: Callable[[int], str],
        leading_none: int = 0,
        listed: Sequence[int] | None = None,
    ) -> None:
        """The first `leading_none` entries are None. `listed` alternatives are the same tokens at every position."""
        self._listed = listed
        self._width = 1 + alternatives
        self._token_text = token_text
        self._leading_none = leading_none
        self._logprobs = array("f")  # The sampler's are float32.
        self._ids = array("i")  # For each position: the token, its rank, and the others' ids, or ranks if listed.

    def add(self, token_id: int, logprobs: Sequence[float], rank_and_ids: Sequence[int]) -> None:
        """A row of `Samples`."""
        self._logprobs.extend(logprobs)
        self._ids.extend((token_id, *rank_and_ids))

    def packed(self) -> PackedLogprobs:
        return self._logprobs.tobytes(), self._ids.tobytes()

    def add_packed(self, packed: PackedLogprobs) -> None:
        self._logprobs.frombytes(packed[0])
        self._ids.frombytes(packed[1])

    def rows(self, start: int, stop: int) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """A copy of those positions, as `add_rows` takes it."""
        first, last, width = max(0, start - self._leading_none), stop - self._leading_none, self._width
        logprobs, ids = (
            self._logprobs[first * width : last * width],
            self._ids[first * (width + 1) : last * (width + 1)],
        )
        return np.array(logprobs, np.float32).reshape(-1, width), np.array(ids, np.int32).reshape(-1, width + 1)

    def add_rows(self, logprobs: NDArray[np.float32], ids: NDArray[np.int32]) -> None:
        """They may have more alternatives."""
        self.add_packed((logprobs[:, : self._width].tobytes(), ids[:, : self._width + 1].tobytes()))

    def extend(self, other: "FlatLogprobs[_Entry]") -> None:
        self._logprobs += other._logprobs
        self._ids += other._ids

    def empty_like(self) -> "FlatLogprobs[_Entry]":
        return FlatLogprobs(self._width - 1, self._token_text, self._leading_none, self._listed)

    def total(self) -> float:
        """Of the tokens' own logprobs."""
        return math.fsum(self._logprobs[:: self._width])  # The bits of `sum` depend on Python's release.

    def __len__(self) -> int:
        return self._leading_none + len(self._logprobs) // self._width

    @overload
    def __getitem__(self, index: int) -> _Entry: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Entry]: ...

    def __getitem__(self, index: int | slice) -> _Entry | list[_Entry]:
        found = range(len(self))[index]
        return list(map(self._entry, found)) if isinstance(found, range) else self._entry(found)

    def __iter__(self) -> Iterator[_Entry]:
        return map(self._entry, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FlatLogprobs | list):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __add__(self, other: Sequence[_Entry]) -> list[_Entry]:
        return [*self, *other]

    def __radd__(self, other: Sequence[_Entry]) -> list[_Entry]:
        return [*other, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self))

    def _entry(self, position: int) -> Any:
        if (row := position - self._leading_none) < 0:
            return None
        width = self._width
        token_id, rank, *columns = self._ids[row * (width + 1) : (row + 1) * (width + 1)]
        logprobs = self._logprobs[row * width : (row + 1) * width]
        others, ranks = (self._listed, columns) if self._listed else (columns, range(1, width))
        return {
            token: Logprob(logprob, place, self._token_text(token))
            for token, logprob, place in zip((token_id, *others), logprobs, (rank, *ranks), strict=True)
        }


ReplyLogprobs = FlatLogprobs[dict[int, Logprob]]
PromptLogprobs = FlatLogprobs[dict[int, Logprob] | None]


def logprobs_per_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else 1 + alternatives


class _PiecedText:
    """A string field that is kept in pieces until it is read, as `+=` would copy a whole reply for each token."""

    def __get__(self, output: "CompletionOutput | None", _owner: object = None) -> str:
        if output is None:
            return ""  # The field's default.
        if isinstance(text := vars(output)["text"], list):
            output.text = text = "".join(text)
        return str(text)

    def __set__(self, output: "CompletionOutput", text: str) -> None:
        vars(output)["text"] = text

    @staticmethod
    def append(output: "CompletionOutput", text: str) -> None:
        if isinstance(pieces := vars(output)["text"], str):
            pieces = vars(output)["text"] = [pieces]
        if len(pieces[-1]) >= _TEXT_PIECE_LENGTH:
            pieces.append("")
        pieces[-1] += text


@dataclass
class RequestSpecDecodeMetrics:
    """The verifications of one reply's drafts. Unlike the reply, they depend on the load and on earlier requests."""

    num_spec_tokens: int  # The most drafts in one.
    histogram: list[int]  # By the number that they accepted.
    num_draft_tokens: int = 0
    per_step_accepted: list[int] = field(default_factory=list)  # Only if detailed, as is the next.
    per_step_drafted: list[int] = field(default_factory=list)

    def observe(self, drafted: int, accepted: int, detailed: bool) -> None:
        self.histogram[accepted] += 1
        self.num_draft_tokens += drafted
        if detailed:
            self.per_step_accepted.append(accepted)
            self.per_step_drafted.append(drafted)

    def to_dict(self) -> dict[str, Any]:
        """As in a server's reply."""
        steps, accepted = sum(self.histogram), sum(length * count for length, count in enumerate(self.histogram))
        details = {"per_step_accepted": self.per_step_accepted, "per_step_drafted": self.per_step_drafted}
        return {
            "mean_acceptance_length": 1 + accepted / max(1, steps),
            "draft_acceptance_rate": accepted / max(1, self.num_draft_tokens),
            "acceptance_histogram": self.histogram,
            "num_spec_steps": steps,
            "num_accepted_draft_tokens": accepted,
            "num_draft_tokens": self.num_draft_tokens,
            "num_spec_tokens": self.num_spec_tokens,
            **(details if self.per_step_drafted else {}),
        }


class WeightVersionSpan(NamedTuple):
    """The tokens of a reply, from `start` up to `end`, that one version of the weights made."""

    version: str
    start: int
    end: int


@dataclass
class CompletionOutput:
    """One reply."""

    index: int
    text: _PiecedText = _PiecedText()
    token_ids: list[int] = field(default_factory=list)
    # For each token, by id: the sampled token first, then the likeliest ones. None unless asked for.
    logprobs: ReplyLogprobs | None = None
    finish_reason: FinishReason | None = None
    # The stop string or id that ended the reply. None for the model's own end of sequence.
    stop_reason: str | int | None = None
    # Once it has finished, with the option per_request_spec_decode_metrics.
    spec_decode_metrics: RequestSpecDecodeMetrics | None = field(default=None, compare=False, repr=False)
    # Once it has finished. There are several only if the engine was paused and updated in its middle.
    weight_versions: list[WeightVersionSpan] | None = field(default=None, compare=False, repr=False)
    reasoning: str | None = None  # If `LLM.chat` has split any from the text.

    @property
    def cumulative_logprob(self) -> float | None:
        return None if self.logprobs is None else self.logprobs.total()

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its `n` replies."""

    prompt: str | None  # None if it was given as ids.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    # As a reply's logprobs, with None for the first token. None unless asked for.
    prompt_logprobs: PromptLogprobs | None = None
    request_id: str = field(default="", compare=False)  # An `LLM` counts its prompts from "0".
    seed: int | None = field(default=None, compare=False)  # Its own, or the one that it drew. None if it is greedy.
    finished: bool = field(default=True, compare=False)  # Only an `AsyncLLM` gives others.


def snapshot(output: CompletionOutput) -> CompletionOutput:
    """A copy that `append_delta` on the original leaves alone."""
    append_delta(copy := CompletionOutput(output.index), output)
    return copy


def append_delta(output: CompletionOutput, delta: CompletionOutput) -> None:
    """Costs what the delta holds, however long the output is."""
    _PiecedText.append(output, delta.text)
    output.token_ids += delta.token_ids
    if delta.logprobs is not None:
        output.logprobs = output.logprobs or delta.logprobs.empty_like()
        output.logprobs.extend(delta.logprobs)
    output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
    if output.finish_reason:
        output.spec_decode_metrics, output.weight_versions = delta.spec_decode_metrics, delta.weight_versions
        output.text = output.text  # Joined, for those who read vars(output).

"""The one function that decides which graph mode a runner gets."""

from collections.abc import Collection
from dataclasses import dataclass

from surefoot.config.graphs import GraphMode, StepPath
from surefoot.ops.needs import CaptureSupport, Support


@dataclass(frozen=True)
class Resolution:
    mode: GraphMode
    reasons: tuple[str, ...]  # One for each change of mode, and always one for running eagerly.


def resolve_mode(
    requested: GraphMode, enforce_eager: bool, weakest: CaptureSupport, query_lens: Collection[int]
) -> Resolution:
    """`query_lens` are the numbers of tokens that the requests of one decode step may have."""
    if enforce_eager:
        return Resolution(GraphMode.NONE, ("enforce_eager is set",))
    if requested is GraphMode.NONE:
        return Resolution(GraphMode.NONE, ("cudagraph_mode NONE was requested",))
    needed, decode_steps = _decode_needs(query_lens)
    if requested.decode_path is StepPath.FULL and weakest.level < needed:
        steps = "at all" if weakest.level is Support.NEVER else f"in {decode_steps}"
        return _changed(requested, GraphMode.PIECEWISE, f"{weakest.layer} cannot be captured {steps}")
    if requested.mixed_path is StepPath.FULL and weakest.level < Support.ALWAYS:
        return _changed(requested, GraphMode.FULL_AND_PIECEWISE, f"{weakest.layer} cannot be captured in mixed steps")
    return Resolution(requested, ())


def _decode_needs(query_lens: Collection[int]) -> tuple[Support, str]:
    if len(set(query_lens)) > 1:
        return Support.ALWAYS, f"decode steps whose requests have {min(query_lens)} to {max(query_lens)} tokens"
    if max(query_lens) > 1:
        return Support.UNIFORM_BATCH, f"decode steps of {max(query_lens)} tokens a request"
    return Support.SINGLE_TOKEN_DECODE, "decode steps"


def _changed(requested: GraphMode, mode: GraphMode, cause: str) -> Resolution:
    return Resolution(mode, (f"{cause}, so {requested} became {mode}",))

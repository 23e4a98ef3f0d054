"""Shows a reply as it is written."""

from contextlib import closing
from typing import TYPE_CHECKING

from surefoot.engine.outputs import CompletionOutput, append_delta

if TYPE_CHECKING:
    from surefoot.engine.core import Engine
    from surefoot.engine.request import Request


def print_reply(engine: "Engine", request: "Request", reply: CompletionOutput) -> None:
    """Fills `reply` on the way, so that the caller has what was printed even after an interruption."""
    from surefoot.engine.streaming import stream_updates

    try:
        with closing(stream_updates(engine, [request])) as updates:
            for update in updates:
                append_delta(reply, update.delta)
                print(update.delta.text, end="", flush=True)
    finally:
        print(flush=True)

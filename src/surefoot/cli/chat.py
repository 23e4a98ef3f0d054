"""`surefoot chat`: a conversation, one line of input a turn."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from rich.console import Console

from surefoot.cli.args import add_engine_arguments, engine_options
from surefoot.cli.printing import print_reply
from surefoot.cli.signals import interruptible
from surefoot.errors import ConfigError, RequestError
from surefoot.frontend.chat import ChatRequest
from surefoot.outputs import CompletionOutput
from surefoot.sampling_params import SamplingParams

if TYPE_CHECKING:
    from surefoot.frontend.client import InprocClient

_ROOM_FOR_A_REPLY = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", help="The system message.")
    add("--max-tokens", type=int, help="The longest reply. Default: the room left.")
    add("--temperature", type=float, help="0 is greedy. Default: the checkpoint's, or 1.")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Talk to a model. Each line of input is one turn.

    Ctrl-C stops a reply. At the prompt, Ctrl-D or Ctrl-C leaves.
    """
    options = engine_options(args)
    flags = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)  # A bad value is refused before the wait for the model.

    from surefoot.frontend.client import InprocClient

    with closing(InprocClient.open(options)) as engine:
        if not engine.tokenizer.has_chat_template:
            raise ConfigError(f"{options.model} has no chat template. Give one with --chat-template.")
        params = engine.inputs.sampling_params(given, max_tokens=None)
        conversation = _Conversation(engine, args.system, params)
        for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
            if line.strip():
                try:
                    conversation.reply_to(line)
                except RequestError as error:
                    _tell(f"That message was left out. {error}")
    return 0


class _Conversation:
    def __init__(self, engine: "InprocClient", system: str | None, params: SamplingParams) -> None:
        self._engine = engine
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._params = params

    def reply_to(self, text: str) -> None:
        turns = [*self._turns, {"role": "user", "content": text}]
        kept = self._latest_that_fit(turns)
        prepared = self._engine.prepare([self._engine.inputs.chat(self._chat(kept), self._params)])
        if forgotten := len(turns) - len(kept):
            _tell(
                f"The conversation has outgrown the context of {self._engine.info.max_model_len:,} tokens, "
                f"so its {forgotten} oldest messages are forgotten."
            )
        reply = CompletionOutput(0)
        with suppress(KeyboardInterrupt), interruptible():
            print_reply(self._engine, prepared, reply)
        if reply.finish_reason == "length":
            _tell(f"The reply was cut off at its limit of {len(reply.token_ids):,} tokens.")
        self._turns = [*kept, {"role": "assistant", "content": reply.text}]

    def _chat(self, turns: list[dict[str, str]]) -> ChatRequest:
        return ChatRequest(messages=self._opening + turns)

    def _latest_that_fit(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """Drops whole exchanges, as many templates insist that the user speaks first."""
        context = self._engine.info.max_model_len
        while True:
            prompt = self._engine.inputs.tokenize(self._chat(turns).render(self._engine.tokenizer))
            if len(turns) == 1 or context - len(prompt) >= min(_ROOM_FOR_A_REPLY, context / 4):
                return turns
            turns = turns[2:]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` editing and history.

    _tell("Ctrl-C stops a reply. Ctrl-D leaves.")
    on_screen = sys.stdout.isatty()  # If not, `input` would write its prompt among the replies.
    while True:
        try:
            with interruptible():  # Readline restores the terminal only if it is left by an exception.
                line = input("> " if on_screen else "")
        except EOFError:
            _tell("")
            return
        except KeyboardInterrupt:
            _tell("")
            raise
        yield line


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Bad bytes then cost only their own line.
    return (line.rstrip("\r\n") for line in sys.stdin)


def _tell(notice: str) -> None:
    Console(stderr=True).out(notice, style="dim", highlight=False)

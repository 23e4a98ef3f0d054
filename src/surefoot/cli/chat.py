"""`surefoot chat`: a conversation, one line of input a turn, with a model here or on a server."""

import argparse
import io
import re
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from rich.console import Console

from surefoot.cli.args import (
    add_engine_arguments,
    add_sampling_arguments,
    check_url_arguments,
    engine_options,
    given_sampling,
    key_for_url,
)
from surefoot.cli.parser import UsageError
from surefoot.cli.printing import Piece, print_text, printed
from surefoot.cli.signals import interruptible
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError, RequestError
from surefoot.frontend.api_client import APIClient, ServerError, printable
from surefoot.frontend.chat import ChatRequest
from surefoot.host.memory import importing_torch

Messages = list[dict[str, str]]

_ROOM_FOR_A_REPLY = 256
_BAD_REQUESTS = (400, 413, 422)
_HELP = """\
/clear  Forget the conversation. The system message stays.
/bye    Leave. So do Ctrl-D, /exit and /quit.
/help   Show this.
Ctrl-C stops a reply."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (MODEL | --url URL [MODEL]) [options]"
    add = parser.add_argument
    add("--system", "--system-prompt", help="The system message.")
    add("--url", metavar="URL", help="Talk to this OpenAI-compatible server. Without MODEL, to its first model.")
    add("--api-key", metavar="KEY", help="The key of the server at --url. Default: $VLLM_API_KEY, or none.")
    add_sampling_arguments(parser, "the room left")
    add_engine_arguments(parser, optional_model=True)


def run(args: argparse.Namespace) -> int:
    """Talk to a model, here or on a server. Each line of input is one turn.

    Ctrl-C stops a reply. /help lists the commands, and /bye or Ctrl-D leaves.
    """
    if args.model is None and args.url is None:
        raise UsageError("Give a MODEL to load, or the --url of a server. See surefoot chat --help.")
    options, sampling, typed = engine_options(args), given_sampling(args), sys.stdin.isatty()
    check_url_arguments(args, options)
    model: _LocalModel | _ServedModel
    if args.url is None:
        if sys.stderr.isatty():
            _tell(f"Loading {options.model} ...")
        model = _LocalModel(options, sampling)
    else:
        model = _ServedModel(APIClient(args.url, key_for_url(args.api_key)), args.model, sampling)
    with closing(model):
        if typed:
            _tell(f"You are talking to {printable(model.name)}. /help lists the commands.")
        _talk(_Conversation(model, args.system), typed)
    return 0


def _talk(conversation: "_Conversation", typed: bool) -> None:
    for line in _typed_lines() if typed else _piped_lines():
        match line.strip():
            case "":
                pass
            case "/bye" | "/exit" | "/quit":
                return
            case "/help" | "/?":
                _tell(_HELP)
            case "/clear":
                conversation.turns = []
                _tell("The conversation is forgotten.")
            case word if typed and re.fullmatch(r"/[a-z]+", word):
                _tell(f"There is no command {word}. /help lists them.")
            case _:
                try:
                    with suppress(KeyboardInterrupt), interruptible():
                        conversation.reply_to(line)
                except (RequestError, ServerError) as error:
                    if isinstance(error, ServerError) and error.status not in _BAD_REQUESTS and not typed:
                        raise  # Nobody is there to send it again.
                    _tell(f"That message was left out. {error}")


class _LocalModel:
    def __init__(self, options: EngineOptions, sampling: Mapping[str, Any]) -> None:
        with importing_torch():
            from surefoot.frontend.inproc_client import InprocClient

        self._engine = InprocClient.open(options)
        self.name, self.context, self.close = options.model, self._engine.info.max_model_len, self._engine.close
        if not self._engine.tokenizer.has_chat_template:
            self.close()
            raise ConfigError(f"{options.model} has no chat template. Give one with --chat-template.")
        self._params = self._engine.inputs.sampling_params(sampling, max_tokens=None)

    def count_tokens(self, messages: Messages) -> int:
        return len(self._engine.inputs.tokenize(ChatRequest(messages=messages).render(self._engine.tokenizer)))

    def reply(self, messages: Messages) -> Generator[Piece, None, None]:
        chat = ChatRequest(messages=messages).with_parsers(self._engine.tokenizer)
        prepared = self._engine.prepare([self._engine.inputs.chat(chat, self._params)])
        with closing(self._engine.run([prepared])) as updates:
            yield from map(Piece.of, updates)


class _ServedModel:
    def __init__(self, client: APIClient, name: str | None, sampling: Mapping[str, Any]) -> None:
        self.name, self.context = client.model(name)
        self._client, self._sampling = client, sampling

    def count_tokens(self, messages: Messages) -> int:
        """0 if the server does not tell."""
        try:
            with self._client.json("/tokenize", {"model": self.name, "messages": messages}) as answer:
                return int(answer["count"])
        except ServerError:
            return 0

    def reply(self, messages: Messages) -> Generator[Piece, None, None]:
        fields, finish_reason = {"model": self.name, "messages": messages, **self._sampling}, None
        with self._client.events("/v1/chat/completions", fields) as events:
            for choice in (choice for event in events for choice in event.get("choices") or ()):
                delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason") or finish_reason
                reasoning = delta.get("reasoning") or delta.get("reasoning_content")
                yield Piece(str(delta.get("content") or ""), str(reasoning or ""), finish_reason)
        if finish_reason is None:
            raise ServerError(f"{self._client.url} broke off before the end of the reply. Check the server.")

    def close(self) -> None:
        """No connection outlasts its request."""


class _Conversation:
    def __init__(self, model: _LocalModel | _ServedModel, system: str | None) -> None:
        self._model = model
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: Messages = []

    def reply_to(self, text: str) -> None:
        """What Ctrl-C leaves of a reply stays in the conversation. A message that fails changes nothing."""
        turns = [*self.turns, {"role": "user", "content": text}]
        kept = self._latest_that_fit(turns)
        said: list[str] = []
        try:
            finish_reason = self._print(self._model.reply(self._opening + kept), said)
        except KeyboardInterrupt:
            if not any(said):
                raise
            finish_reason = None
        self.turns = [*kept, {"role": "assistant", "content": "".join(said)}]
        if finish_reason == "length":
            _tell("The reply was cut off at its limit of tokens.")
        if forgotten := len(turns) - len(kept):
            _tell(
                f"The conversation has outgrown the context of {self._model.context:,} tokens, "
                f"so its {forgotten} oldest messages are forgotten."
            )

    def _print(self, reply: Generator[Piece, None, None], said: list[str]) -> str | None:
        """Returns the finish reason."""
        piece = None
        try:
            with closing(reply):
                for piece in printed(reply):
                    said.append(piece.text)
        finally:
            if piece:
                print_text("\n")
        return piece.finish_reason if piece else None

    def _latest_that_fit(self, turns: Messages) -> Messages:
        """Drops whole exchanges, as many templates insist that the user speaks first."""
        context = self._model.context
        while context and len(turns) > 1:
            if context - self._model.count_tokens(self._opening + turns) >= min(_ROOM_FOR_A_REPLY, context / 4):
                break
            turns = turns[2:]
        return turns


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` editing and history.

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

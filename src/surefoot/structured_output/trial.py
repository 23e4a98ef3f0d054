"""Tries each new grammar out in a process of its own, under limits on its time, memory and stack.

A compilation cannot be interrupted, a few characters can ask for gigabytes, and llguidance follows references by
recursion. One helper process holds the vocabulary, and forks for each trial.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from surefoot.errors import EngineError

# Of the processor's time, so that a busy machine refuses no more than an idle one. The engine repeats the work.
TRIAL_SECONDS = 2.5
MAX_GRAMMAR_BYTES = 256 << 20
_STACK_BYTES = 2 << 20  # Well below that of the thread which compiles the grammar for use.
_SPARE_ITEMS = 2000
_MOST_ITEMS = 12_000


class Vocabulary:
    """What llguidance reads. The bytes are the detokenizer's own, so the grammar sees the text that the user will."""

    bos_token_id = None

    def __init__(
        self,
        tokens: list[bytes],
        special_token_ids: Sequence[int],
        eos_token_ids: Sequence[int],
        encode: Callable[[str], list[int]] = lambda _: [],
    ) -> None:
        self.tokens = tokens
        self.special_token_ids = special_token_ids
        self.eos_token_id = eos_token_ids[0]
        self._special = set(special_token_ids)
        self._encode = encode
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=list(eos_token_ids))

    def __call__(self, text: str) -> list[int]:
        """Spells text that the grammar forces, as the model would expect it if that gives these very bytes."""
        wanted, ids = text.encode(), self._encode(text)
        spelled = (self.tokens[token] for token in ids if token < len(self.tokens) and token not in self._special)
        if b"".join(spelled) == wanted or not hasattr(self, "compiled"):
            return ids
        return self.compiled.greedy_tokenize(text)

    def matcher(self, grammar: str) -> LLMatcher:
        # Each alternative and each key of a schema may add items to a row. Others come from ambiguity, and are slow.
        items = min(_SPARE_ITEMS + 2 * grammar.count("|") + 5 * grammar.count('": '), _MOST_ITEMS)
        limits = LLParserLimits(max_items_in_row=items, step_max_items=25 * items, verbose_errors=False)
        return LLMatcher(self.compiled, grammar, log_level=0, limits=limits)


class Passed(NamedTuple):
    grammar: str
    memory_bytes: int
    unenforced: list[str]  # Keywords of its schemas.


class Trials:
    """Any thread may use it."""

    def __init__(self, tokens: list[bytes], special_token_ids: Sequence[int], eos_token_ids: Sequence[int]) -> None:
        self._vocabulary = json.dumps([[token.hex() for token in tokens], special_token_ids, eos_token_ids]).encode()
        self._lock = threading.Lock()
        self._start()

    def run(self, kind: str, text: str) -> Passed:
        """Raises ValueError with the cause."""
        ours, theirs = socket.socketpair()
        answer = b""
        with ours, suppress(ConnectionError):
            with theirs, self._lock:
                if self._helper.poll() is not None:
                    self._stop()
                    self._start()
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            ours.sendall(json.dumps([kind, text]).encode() + b"\n")
            with ours.makefile("rb") as reader:
                answer = reader.read()
        if not answer:
            raise EngineError("The process that tries grammars out has ended. Send the request again.")
        if not answer.endswith(b"\n"):
            raise ValueError(
                f"its references go too deep, or it takes more than {TRIAL_SECONDS} s or "
                f"{MAX_GRAMMAR_BYTES >> 20} MiB to compile"
            )
        if isinstance(result := json.loads(answer), str):
            raise ValueError(result)
        return Passed(*result)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(len(self._vocabulary))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it.
            )
        self._stop = weakref.finalize(self, _stop, self._helper, self._control)
        with suppress(ConnectionError):
            self._control.sendall(self._vocabulary)


def _stop(helper: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    helper.kill()
    helper.wait()


def _serve(vocabulary_bytes: int) -> None:
    """Ends when the engine's process does."""
    from surefoot.structured_output.compiler import translate

    control = socket.socket(fileno=sys.stdin.fileno())
    tokens, special_token_ids, eos_token_ids = json.loads(control.recv(vocabulary_bytes, socket.MSG_WAITALL))
    vocabulary = Vocabulary(list(map(bytes.fromhex, tokens)), special_token_ids, eos_token_ids)
    special_tokens = {vocabulary.tokens[token].decode(errors="replace") for token in special_token_ids}

    def try_out(kind: str, text: str) -> Passed | str:
        before = _limit_this_process()
        unenforced: set[str] = set()
        try:
            _check(vocabulary.matcher(grammar := translate(kind, text, special_tokens, unenforced)))
        except ValueError as error:
            return str(error)
        except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
            return f"a keyword has a value of the wrong kind ({error})"
        return Passed(grammar, _data_bytes() - before, sorted(unenforced))

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # A trial that dies would fill the server's log.
    threading.stack_size(_STACK_BYTES)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if os.fork():
                continue
            try:
                control.close()
                source = json.loads(client.makefile("rb").readline())
                client.sendall(b" ")  # From here on, an early end is the grammar's fault.
                client.sendall(json.dumps(ThreadPoolExecutor(1).submit(try_out, *source).result()).encode() + b"\n")
            finally:
                os._exit(0)


def _limit_this_process() -> int:
    held = _data_bytes()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (held + MAX_GRAMMAR_BYTES,) * 2)
    signal.setitimer(signal.ITIMER_PROF, TRIAL_SECONDS)
    return held


def _data_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()


def _check(matcher: LLMatcher) -> None:
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    if not allowed and not matcher.is_error():
        raise ValueError("no token can begin it")
    # Some of Lark's options count tokens or hide text, and llguidance cannot take those tokens back.
    if matcher.is_error() or not (matcher.consume_token((allowed & -allowed).bit_length() - 1) and matcher.rollback(1)):
        raise ValueError(matcher.get_error())


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

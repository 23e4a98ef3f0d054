"""Starts this machine's ranks, and makes sure that none outlives the process that started it."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, Pipe

from surefoot.backends.devices import environment_of_rank
from surefoot.config.options import EngineOptions
from surefoot.distributed.rendezvous import SECRET_VARIABLE, Place
from surefoot.errors import ConfigError, EngineError

_EXIT_SECONDS = 5
_POLL_SECONDS = 0.05
_SHORTEST_SECRET = 16


def secret_for(options: EngineOptions) -> str:
    if options.nnodes == 1:
        return secrets.token_hex()
    if len(secret := os.environ.get(SECRET_VARIABLE, "")) < _SHORTEST_SECRET:
        raise ConfigError(
            f"Nodes prove to each other that they share a secret, but {SECRET_VARIABLE} "
            f"{f'has fewer than {_SHORTEST_SECRET} characters' if secret else 'is not set'}. "
            "Set it to the same value on every node. `openssl rand -hex 32` makes one."
        )
    return secret


class Followers:
    """A rank's standard input is a link to this process. It brings the secret, and takes back the rank's last words."""

    def __init__(self, options: EngineOptions, first: Place) -> None:
        """From the rank of `first` to this machine's last."""
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._links: dict[int, Connection] = {}
        self._lock = threading.Lock()  # The pulse's thread ends them too.
        try:
            for rank in range(first.rank, (options.node_rank + 1) * first.local_size):
                self._start(options, replace(first, rank=rank))
        except BaseException:
            self.end()
            raise

    def killed(self, seconds: float = 0) -> str | None:
        """In words, which rank a signal has ended. Its links break a moment before that can be seen."""
        deadline = time.monotonic() + seconds
        while True:
            for rank, process in self._processes.items():
                if (status := process.poll() or 0) < 0:
                    hint = ", perhaps for want of memory" * (-status == signal.SIGKILL)
                    return f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
            if not self._processes or time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)

    def check(self) -> None:
        for rank, process in self._processes.items():
            if process.poll():
                if killed := self.killed():
                    raise EngineError(f"The engine has stopped: {killed}. Start it again, on every node.")
                raise EngineError(self._last_words(rank) or f"Rank {rank} has ended with status {process.returncode}.")

    def wait(self) -> None:
        while any(process.poll() is None for process in self._processes.values()):
            self.check()
            time.sleep(_POLL_SECONDS)
        self.check()

    def end(self) -> None:
        """A rank exits when its link closes, which also happens if this process is killed."""
        with self._lock:
            for link in self._links.values():
                link.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes.values():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _start(self, options: EngineOptions, place: Place) -> None:
        environment = environment_of_rank(options.device, place.rank % place.local_size, place.local_size)
        self._links[place.rank], theirs = Pipe()
        # The rank inherits this, and lifts it once Ctrl-C would no longer print a traceback.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._processes[place.rank] = subprocess.Popen(
                # Isolated from the working folder, and from the terminal's signals: rank 0 says when to stop.
                [sys.executable, "-P", "-m", "surefoot.engine.ranks.follower"],
                stdin=theirs.fileno(),
                pass_fds=place.mailboxes,
                env=os.environ | environment,
                start_new_session=True,
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        brief = {"place": asdict(place), "model": options.model, "options": options.as_keywords()}
        with suppress(ConnectionError):  # `check` will say what became of it.
            self._links[place.rank].send_bytes(json.dumps(brief).encode())

    def _last_words(self, rank: int) -> str | None:
        with self._lock, suppress(OSError, EOFError):
            return str(json.loads(self._links[rank].recv_bytes()))
        return None


def serve_node(options: EngineOptions) -> None:
    """On a node other than 0: runs its ranks until rank 0 stops them."""
    size, local_size, secret = options.tensor_parallel_size, options.local_ranks, secret_for(options)
    place = Place(options.master_addr, options.master_port, options.node_rank * local_size, size, local_size, secret)
    followers = Followers(options, place)
    try:
        followers.wait()
    finally:
        followers.end()

"""Starts this machine's ranks, and makes sure that none outlives the process that started it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, replace

from surefoot.backends.devices import environment_of_rank
from surefoot.backends.links import Place
from surefoot.engine.options import EngineOptions
from surefoot.errors import EngineError

_EXIT_SECONDS = 5


class Followers:
    def __init__(self, options: EngineOptions, first: Place) -> None:
        """From the rank of `first` to this machine's last."""
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        for rank in range(first.rank, (options.node_rank + 1) * first.local_size):
            self._processes[rank] = process = subprocess.Popen(
                # Isolated from the working folder, and from the terminal's signals: rank 0 says when to stop.
                [sys.executable, "-P", "-m", "surefoot.engine.ranks.follower"],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=first.mailboxes,
                env=os.environ | environment_of_rank(options.device, rank % first.local_size, first.local_size),
                start_new_session=True,
            )
            assert process.stdin is not None
            brief = {
                "place": asdict(replace(first, rank=rank)),
                "model": options.model,
                "options": options.as_keywords(),
            }
            process.stdin.write(json.dumps(brief).encode() + b"\n")

    def check(self) -> None:
        for rank, process in self._processes.items():
            if process.poll():
                raise EngineError(f"Rank {rank} has ended with the status {process.returncode}. Its log has the cause.")

    def wait(self) -> None:
        while any(process.poll() is None for process in self._processes.values()):
            self.check()
            time.sleep(0.2)
        self.check()

    def end(self) -> None:
        """A rank exits when its standard input closes, which also happens if this process is killed."""
        for process in self._processes.values():
            assert process.stdin is not None
            process.stdin.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes.values():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def serve_node(options: EngineOptions) -> None:
    """On a node other than 0: runs its ranks until rank 0 stops them."""
    size, local_size = options.tensor_parallel_size, options.local_ranks
    place = Place(options.master_addr, options.master_port, options.node_rank * local_size, size, local_size)
    followers = Followers(options, place)
    try:
        followers.wait()
    finally:
        followers.end()

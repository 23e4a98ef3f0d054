"""Starts a server for a benchmark, and is a client that takes little from the cores that it shares with it."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SECONDS_TO_STOP = 10


@dataclass
class Server:
    port: int
    pid: int
    log: Path

    def has_exited(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def memory_bytes(self) -> int:
        """The proportional set size of its process group, which counts the resident part of mapped files too."""
        total = 0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # It has just ended.
                if os.getpgid(int(process.name)) == self.pid:
                    sizes = re.findall(r"^Pss: +(\d+) kB", (process / "smaps_rollup").read_text(), re.MULTILINE)
                    total += 1024 * sum(map(int, sizes))
        return total


@contextmanager
def launched(command: Sequence[str]) -> Iterator[Server]:
    """Any server, at once, with `{port}` in its command replaced. Its processes all end with the block."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    words = [word.replace("{port}", str(port)) for word in command]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0) as process,
    ):
        server = Server(port, process.pid, Path(log.name))
        try:
            yield server
        finally:
            # It is not waited for until both signals are sent, so its group's id cannot have passed to another.
            os.killpg(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + _SECONDS_TO_STOP
            try:
                while not server.has_exited() and time.monotonic() < deadline:
                    time.sleep(0.05)
            finally:
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "surefoot", "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (address := re.search(r"Serving .*:(\d+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield Server(int(address[1]), process.pid, log)
        finally:
            process.terminate()


@asynccontextmanager
async def open_stream(
    port: int, body: dict[str, Any], buffer_bytes: int = 1 << 16
) -> AsyncIterator[asyncio.StreamReader]:
    """Asks for a streamed completion. The client takes in only about `buffer_bytes` more than it has read."""
    content = json.dumps(body | {"stream": True, "return_token_ids": True}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
    connection.connect(("127.0.0.1", port))
    reader, writer = await asyncio.open_connection(sock=connection, limit=buffer_bytes)
    with closing(writer):
        writer.write(head.encode() + content)
        yield reader


async def read_tokens(reader: asyncio.StreamReader) -> list[int]:
    """Raises unless the stream is complete. The server writes whole events, so no line of the framing cuts one."""
    if (status := await reader.readline()).split()[1:2] != [b"200"]:
        raise ConnectionError(f"The server answered {status!r}.")
    tokens = []
    while (line := await reader.readuntil(b"\n")) != b"data: [DONE]\n":
        if line.startswith(b"data: "):
            tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    return tokens

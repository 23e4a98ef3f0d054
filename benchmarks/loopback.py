"""Starts a server for a benchmark, and is a client that takes little from the cores that it shares with it."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Server:
    port: int
    pid: int
    log: Path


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

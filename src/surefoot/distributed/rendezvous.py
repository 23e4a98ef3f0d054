"""How ranks find each other and connect. Nothing is sent until both ends have proved the secret.

torch's TCP store and gloo take any caller, for as long as they run, so neither is used.
"""

import hmac
import json
import logging
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import Any

from surefoot.errors import ConfigError

SECRET_VARIABLE = "SUREFOOT_RANK_SECRET"
JOIN_SECONDS = 600
MOST_UNPROVEN = 128  # Callers at one time. Past that the oldest is dropped, and a real rank calls again.
_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.1
_TOKEN_BYTES = 32  # Of a nonce, and of a proof.
_HELLO = struct.Struct(f"!{_TOKEN_BYTES}s8pII")  # The caller's nonce, what the link is for, its rank and the ranks.

_log = logging.getLogger(__name__)

Links = dict[int, Connection]  # By the rank at the other end. Use only the methods for bytes: the others pickle.


class Purpose(StrEnum):
    """What a link is for. The values stay, so that nodes of two releases get as far as comparing their versions."""

    HEARTBEAT = "pulse"
    CONTROL = "orders"
    ALL_GATHER = "rows"


@dataclass(frozen=True)
class RankSetup:
    """All that a process needs to join the others."""

    address: str  # Of rank 0, as is the port.
    port: int
    tp_rank: int
    size: int
    local_size: int
    secret: str = field(repr=False)
    shm_descriptors: Sequence[int] = ()  # Inherited, if all ranks are on this machine's CPU.


def listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(
            f"A rank cannot listen on {address}:{port} ({error.strerror}). "
            "Give an address of node 0 as master_addr, and a free master_port."
        ) from None


def socket_of(link: Connection) -> socket.socket:
    """A second handle, for the caller to close."""
    return socket.socket(fileno=os.dup(link.fileno()))


class Rendezvous:
    """Every rank makes the same calls. Each returns once all have."""

    def __init__(self, setup: RankSetup, listener: socket.socket | None, check: Callable[[], None]) -> None:
        """Rank 0 has the `listener`. `check` is called while waiting, and raises if that is in vain."""
        self._setup = setup
        self._check = check
        self._listener = listener
        self._deadline = time.monotonic() + JOIN_SECONDS
        self._refused: set[str] = set()

    def connect_to_driver(self, purpose: Purpose) -> Links:
        """Rank 0 gets a link to each worker, and a worker one to rank 0."""
        if self._listener:
            return self._accept_ranks(self._listener, purpose)
        return {0: self._connect(0, self._setup.address, self._setup.port, purpose)}

    def connect_to_all(self, control: Links, exchange: Callable[[Any], list[Any]]) -> Links:
        """Each rank calls the lower ones, which listen on the address from which they reach rank 0."""
        if self._listener:
            exchange((self._setup.address, self._setup.port))
            return self._accept_ranks(self._listener, Purpose.ALL_GATHER)
        with socket_of(control[0]) as own, listen(own.getsockname()[0], 0) as listener:
            lower = exchange(listener.getsockname()[:2])[: self._setup.tp_rank]
            links = {
                rank: self._connect(rank, address, port, Purpose.ALL_GATHER)
                for rank, (address, port) in enumerate(lower)
            }
            return links | self._accept_ranks(listener, Purpose.ALL_GATHER)

    def _accept_ranks(self, listener: socket.socket, purpose: Purpose) -> Links:
        """All higher ranks. Each is answered with nothing once all are there, or with the reason for refusing it."""
        joined: Links = {}
        wanted = range(self._setup.tp_rank + 1, self._setup.size)
        with closing(self._proven_callers(listener)) as callers:
            while missing := [rank for rank in wanted if rank not in joined]:
                self._check_waiting(f"The ranks {missing} did not join within {JOIN_SECONDS} s. Start every node.")
                proven = next(callers)
                # One that has hung up may be started again.
                joined = {rank: link for rank, link in joined.items() if not link.poll()}
                for link, hello in proven:
                    _, their_purpose, rank, size = _HELLO.unpack(hello)
                    if size != self._setup.size:
                        refusal = (
                            f"Ranks 0 and {rank} differ in tensor_parallel_size: {self._setup.size} and {size}. "
                            "Give every node the same flags."
                        )
                    elif rank in joined or rank not in wanted or their_purpose != purpose.encode():
                        refusal = f"Rank {rank} has joined already. Give each node a node_rank of its own."
                    else:
                        joined[rank] = link
                        continue
                    _log.warning("refused a rank: %s", refusal)
                    with link, suppress(OSError):
                        link.send_bytes(json.dumps(refusal).encode())
        for link in joined.values():
            link.send_bytes(b"null")
        return dict(sorted(joined.items()))

    def _proven_callers(self, listener: socket.socket) -> Generator[list[tuple[Connection, bytes]], None, None]:
        """Those of each short wait, with their hellos. No caller is ever waited for, so none can hold up another."""
        unproven: dict[socket.socket, tuple[str, bytes, bytearray]] = {}
        selector = selectors.DefaultSelector()

        def drop(caller: socket.socket) -> None:
            selector.unregister(caller)
            del unproven[caller]
            caller.close()

        def accept() -> None:
            caller, (host, *_) = listener.accept()
            caller.setblocking(False)
            selector.register(caller, selectors.EVENT_READ)
            unproven[caller] = host, (nonce := secrets.token_bytes(_TOKEN_BYTES)), bytearray()
            if len(unproven) > MOST_UNPROVEN:
                drop(next(iter(unproven)))
            caller.send(nonce)

        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)
        try:
            while True:
                proven, ready = [], [key.fileobj for key, _ in selector.select(_POLL_SECONDS)]
                for caller in [each for each in unproven if each in ready]:
                    host, nonce, received = unproven[caller]
                    with suppress(OSError):
                        received += (more := caller.recv(_HELLO.size + _TOKEN_BYTES - len(received)))
                        if more and len(received) < _HELLO.size + _TOKEN_BYTES:
                            continue
                        if more and self._verify(caller, host, nonce, bytes(received)):
                            proven.append((_link(caller), bytes(received[: _HELLO.size])))
                    drop(caller)
                if listener in ready:
                    with suppress(OSError):
                        accept()
                yield proven
        finally:
            for caller in list(unproven):
                drop(caller)
            selector.close()

    def _verify(self, caller: socket.socket, host: str, nonce: bytes, received: bytes) -> bool:
        """The caller proves itself first, so that a stranger gets nothing to try guesses on."""
        hello, proof = received[: _HELLO.size], received[_HELLO.size :]
        known = hmac.compare_digest(proof, self._proof(b"caller", nonce, hello))
        if not known and host not in self._refused:
            self._refused.add(host)
            _log.warning("refused a caller at %s, which does not have the ranks' secret", host)
        caller.send(self._proof(b"listener", nonce, hello) if known else bytes(_TOKEN_BYTES))
        return known

    def _connect(self, rank: int, address: str, port: int, purpose: Purpose) -> Connection:
        late = (
            f"Rank {rank} did not answer at {address}:{port} within {JOIN_SECONDS} s, or not all ranks joined it. "
            "Start every node, and check master_addr and master_port."
        )
        while True:
            self._check_waiting(late)
            with suppress(OSError, EOFError), socket.create_connection((address, port), _CONNECT_SECONDS) as peer:
                hello = _HELLO.pack(
                    secrets.token_bytes(_TOKEN_BYTES), purpose.encode(), self._setup.tp_rank, self._setup.size
                )
                nonce = _read_token(peer)
                peer.sendall(hello + self._proof(b"caller", nonce, hello))
                if not hmac.compare_digest(_read_token(peer), self._proof(b"listener", nonce, hello)):
                    raise ConfigError(
                        f"What listens at {address}:{port} does not have this node's secret. "
                        f"Give every node the same {SECRET_VARIABLE}, and check master_addr and master_port."
                    )
                link = _link(peer)
                while not link.poll(_POLL_SECONDS):
                    self._check_waiting(late)
                if refusal := json.loads(link.recv_bytes()):
                    raise ConfigError(refusal)
                return link
            time.sleep(_POLL_SECONDS)

    def _proof(self, role: bytes, nonce: bytes, hello: bytes) -> bytes:
        """Both nonces keep it from being replayed, and the role from being sent back."""
        return hmac.digest(os.fsencode(self._setup.secret), role + nonce + hello, "sha256")

    def _check_waiting(self, late: str) -> None:
        self._check()
        if time.monotonic() > self._deadline:
            raise ConfigError(late)


def _read_token(peer: socket.socket) -> bytes:
    token = b""
    while len(token) < _TOKEN_BYTES:
        if not (more := peer.recv(_TOKEN_BYTES - len(token))):
            raise EOFError
        token += more
    return token


def _link(peer: socket.socket) -> Connection:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setblocking(True)
    return Connection(os.dup(peer.fileno()))

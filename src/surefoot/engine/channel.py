"""What passes between a front end and a core's process, and the two ZeroMQ sockets that carry it.

The core listens, under a CURVE key that it makes anew and gives only to its parent. Nobody else can send or read a
message, and on Linux a local socket has no file.
"""

import json
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec
import zmq
from numpy.typing import NDArray

from surefoot.codec import Codec
from surefoot.engine.messages import (
    CoreStatus,
    EngineCoreOutput,
    EngineCoreRequest,
    EngineInfo,
    Failure,
    WeightFiles,
    WeightsIdentity,
)

Argument = TypeVar("Argument")
Result = TypeVar("Result")

# A second connection could have missed messages, so none is made. With -1, ZeroMQ would drop what has come in.
_NEVER_MILLISECONDS = 1 << 29
_PINGS_PER_TIMEOUT = 5
_MOST_AT_ONCE = 256


class CoreSetup(NamedTuple):
    """It reaches a new process as JSON, on its standard input."""

    model: str
    keywords: dict[str, Any]
    log_level: int
    gives_tokenizer_digest: bool
    environment: dict[str, str]
    cpus: list[int] | None = None
    host: str | None = None  # On which it listens, if the front end may be on another machine.


class Address(NamedTuple):
    """It comes back the same way."""

    commands: str
    events: str
    key: str
    host: str
    pid: int


class LoRAFactors(msgspec.Struct):
    factors: dict[str, tuple[NDArray[Any], NDArray[Any]]]
    digest: str


class Method(Generic[Argument, Result]):
    """One that the front end may call."""

    def __init__(self, name: str, argument: Any, result: Any) -> None:
        self.name = name
        self.argument: Codec[Argument] = Codec(argument)
        self.result: Codec[Result] = Codec(result)


CHECK = Method[EngineCoreRequest, int]("check", EngineCoreRequest, int)  # Gives the bytes of its compiled grammar.
READ_LORA = Method[tuple[bytes, str], LoRAFactors]("read_lora", tuple[bytes, str], LoRAFactors)
STATUS = Method[None, CoreStatus]("status", None, CoreStatus)
# These run between two steps, after all that was sent before them.
SYNCHRONIZE = Method[None, None]("synchronize", None, None)
RESET_PREFIX_CACHE = Method[bool, bool]("reset_prefix_cache", bool, bool)
CHECK_WEIGHTS = Method[WeightFiles, None]("check_weights", WeightFiles, None)
UPDATE_WEIGHTS = Method[WeightFiles, WeightsIdentity]("update_weights", WeightFiles, WeightsIdentity)
BETWEEN_STEPS = {method.name for method in (SYNCHRONIZE, RESET_PREFIX_CACHE, CHECK_WEIGHTS, UPDATE_WEIGHTS)}


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Add(_Message):
    request: EngineCoreRequest
    rounds: list[int]  # For each choice, as `EngineCore.add` takes them.


class Abort(_Message):
    ids: list[int]


class AddLoRA(_Message):
    id: int
    lora: LoRAFactors


class RemoveLoRA(_Message):
    id: int


class Shutdown(_Message):
    """The core tells its ranks that nothing has failed, and exits."""


class Call(_Message):
    number: int
    method: str
    argument: bytes


class Ready(_Message):
    info_json: str  # MessagePack cannot hold every number and text of a checkpoint's JSON.
    tokenizer_digest: str | None
    idle_blocks: int  # That the prefix cache keeps.

    @classmethod
    def of(cls, info: EngineInfo, tokenizer_digest: str | None, idle_blocks: int) -> Self:
        return cls(json.dumps(msgspec.to_builtins(info)), tokenizer_digest, idle_blocks)

    def info(self) -> EngineInfo:
        return msgspec.convert(json.loads(self.info_json), EngineInfo, str_keys=True)


class Outputs(_Message):
    outputs: list[EngineCoreOutput]


class Reply(_Message):
    number: int
    result: bytes | Failure


class Log(_Message):
    level: int
    text: str


class Stopped(_Message):
    cause: str


Command = Add | Abort | AddLoRA | RemoveLoRA | Shutdown | Call
Event = Ready | Outputs | Reply | Log | Stopped
_COMMANDS: Codec[Command] = Codec(Command)
_EVENTS: Codec[Event] = Codec(Event)


class CoreChannel:
    """Any thread may send, and waits while the front end is far behind. One receives."""

    def __init__(self, host: str | None) -> None:
        context = zmq.Context()
        public_key, secret_key = zmq.curve_keypair()
        self._commands, self._events = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        self._commands.rcvhwm = 0  # Behind a full queue, pings would go unanswered.
        for socket in (self._commands, self._events):
            socket.curve_secretkey, socket.curve_server = secret_key, True
            _bind(socket, host)
        self.endpoints = [socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in (self._commands, self._events)]
        self.key = public_key.decode()
        self._sending = threading.RLock()

    def send(self, event: Event) -> None:
        data = _EVENTS.encode(event)
        with self._sending:
            self._events.send(data)

    def receive(self) -> Command:
        return _COMMANDS.decode(self._commands.recv())


def _bind(socket: zmq.Socket[bytes], host: str | None) -> None:
    if host is None and sys.platform == "linux":
        socket.bind(f"ipc://@surefoot-{secrets.token_hex(16)}")
    else:
        socket.ipv6 = ":" in (host := host or "127.0.0.1")
        socket.bind(f"tcp://[{host}]:*" if socket.ipv6 else f"tcp://{host}:*")


class FrontEndChannel:
    """One thread uses it, and never waits. ZeroMQ's own thread answers the pings, so a core's busy GIL is no hang."""

    def __init__(self, address: Address, poller: zmq.Poller, heartbeat_timeout: float) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._poller = poller
        self._commands, self._events = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        self._commands.sndhwm = 0
        self._commands.heartbeat_ivl = max(1, int(1000 * heartbeat_timeout / _PINGS_PER_TIMEOUT)) * (
            heartbeat_timeout > 0
        )
        self._commands.heartbeat_timeout = int(1000 * heartbeat_timeout)
        self._monitors = []
        for socket, endpoint in ((self._commands, address.commands), (self._events, address.events)):
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = address.key.encode()
            socket.reconnect_ivl, socket.ipv6 = _NEVER_MILLISECONDS, "[" in endpoint
            socket.connect_timeout = int(1000 * heartbeat_timeout)
            losses = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
            self._monitors.append(socket.get_monitor_socket(losses, f"inproc://{secrets.token_hex(8)}"))
            socket.connect(endpoint)
        for socket in (self._events, *self._monitors):
            poller.register(socket, zmq.POLLIN)

    def send(self, command: Command) -> None:
        with suppress(zmq.Again):  # The connection is gone, as `is_broken` will say.
            self._commands.send(_COMMANDS.encode(command), zmq.DONTWAIT)

    def receive(self, readable: dict[object, int]) -> Iterator[Event]:
        """`readable` is what the poller gave."""
        for _ in range(_MOST_AT_ONCE if self._events in readable else 0):
            yield _EVENTS.decode(self._events.recv())
            if not self._events.get(zmq.EVENTS):
                return

    def is_broken(self, readable: dict[object, int]) -> bool:
        return any(monitor in readable for monitor in self._monitors)

    def close(self) -> None:
        for socket in (self._commands, self._events):
            socket.disable_monitor()
        for socket in (self._events, *self._monitors):
            self._poller.unregister(socket)
        for socket in (self._commands, self._events, *self._monitors):
            socket.close(linger=0)

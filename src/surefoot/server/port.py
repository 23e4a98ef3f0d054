"""Claims the server's port. It needs no model, so a port in use is known before one loads."""

import errno
import socket

from surefoot.errors import ConfigError


def claim_port(host: str, port: int) -> socket.socket:
    """It listens at once, as a port that is only bound can still be taken. Early clients wait in the backlog."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} of {host} is in use. Stop what holds it, or give another --port.") from None
        raise ConfigError(f"Cannot listen on port {port} of {host!r}: {error}. Check --host and --port.") from None
    # Connections inherit this. Without it, a small write waits up to 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"

"""Where the server listens, and with which certificate. No web package is imported, so this comes before the model."""

import errno
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn

from surefoot.errors import ConfigError
from surefoot.server.options import ServerOptions

_log = logging.getLogger(__name__)


class Certificates:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._seen = self._stamps()
        self.context = _tls_context(options)  # For the next connection.

    def refresh(self) -> None:
        """Reads the files again if they have changed. They may be replaced one at a time."""
        if (stamps := self._stamps()) == self._seen:
            return
        self._seen = stamps
        try:
            self.context = _tls_context(self._options)
        except ConfigError as error:
            _log.warning("The TLS files have changed, but the old ones stay in use: %s", error)
        else:
            _log.info("The TLS files have changed. New connections use them.")

    def _stamps(self) -> list[tuple[int, int]]:
        stamps = []
        for path in filter(None, (self._options.ssl_certfile, self._options.ssl_keyfile, self._options.ssl_ca_certs)):
            with suppress(OSError):
                stamps.append(((status := Path(path).stat()).st_ino, status.st_ctime_ns))
        return stamps


class Listener:
    """It listens at once, as a port that is only bound can still be taken. Early clients wait in the backlog."""

    def __init__(self, options: ServerOptions) -> None:
        self.certificates = Certificates(options) if options.ssl_certfile else None
        self._path = path = options.uds
        self.socket = _claim_path(path, options.uds_mode) if path else _claim_port(options.host, options.port)

    def close(self) -> None:
        self.socket.close()
        if self._path:
            _remove_if_stale(self._path)  # The next server may have taken it while this one finished its requests.

    @property
    def on_loopback(self) -> bool:
        return self.socket.family != socket.AF_UNIX and ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        scheme, address = "https" if self.certificates else "http", self.socket.getsockname()
        if self.socket.family == socket.AF_UNIX:
            return f"{scheme}+unix:{address}"
        host, port, *_ = address
        return f"{scheme}://[{host}]:{port}" if self.socket.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"


def _claim_port(host: str, port: int) -> socket.socket:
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


def _claim_path(path: str, mode: str) -> socket.socket:
    _remove_if_stale(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
        Path(path).chmod(int(mode, 8))  # Nobody can connect before `listen`.
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        cause = error.strerror or error
        if error.errno == errno.EADDRINUSE:
            cause = "Another server listens there" if Path(path).is_socket() else "It exists, and is no socket"
        raise ConfigError(f"Cannot listen on {path!r}: {cause}. Give another --uds.") from None
    return listener


def _remove_if_stale(path: str) -> None:
    """Only a socket on which nobody listens."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
            Path(path).unlink()


def _tls_context(options: ServerOptions) -> ssl.SSLContext:
    """OpenSSL's errors name no file, so each is tried alone first."""
    assert options.ssl_certfile
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    with _reading("--ssl-certfile", options.ssl_certfile, "certificate"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(options.ssl_certfile)
    if options.ssl_ca_certs:
        with _reading("--ssl-ca-certs", options.ssl_ca_certs, "certificate"):
            context.load_verify_locations(options.ssl_ca_certs)
    if options.ssl_ciphers:
        context.set_ciphers(options.ssl_ciphers)
    _load_key(context, options.ssl_certfile, options.ssl_keyfile)
    return context


def _load_key(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    flag, path = ("--ssl-keyfile", keyfile) if keyfile else ("--ssl-certfile", certfile)

    def refuse_password() -> NoReturn:  # OpenSSL would ask at the terminal.
        raise ConfigError(f"The key in {flag} {path!r} has a password. Save it without one: openssl pkey -in FILE.")

    with _reading(flag, path, "private key", "" if keyfile else ", or give --ssl-keyfile"):
        try:
            context.load_cert_chain(certfile, keyfile, refuse_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise ConfigError(
                    f"The key in {flag} {path!r} is not that of the first certificate in {certfile!r}. "
                    "Give a pair, with the server's own certificate before those of its issuers."
                ) from None
            if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
                raise ConfigError(
                    f"--ssl-certfile {certfile!r} is too weak for OpenSSL ({error.reason}). Have a new one issued."
                ) from None
            raise


@contextmanager
def _reading(flag: str, path: str, what: str, other_remedy: str = "") -> Iterator[None]:
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise ConfigError(f"{flag} {path!r} is not a regular file. Give a PEM file.")
        yield
    except ssl.SSLError:
        raise ConfigError(f"{flag} {path!r} has no whole {what} in PEM format. Convert it{other_remedy}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {flag} {path!r}: {error.strerror}. Check the path and its mode.") from None

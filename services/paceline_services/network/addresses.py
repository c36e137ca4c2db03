"""HOST:PORT strings and listening ports."""

import errno
import ipaddress
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paceline_services.errors import ListenError

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        host = ""
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051")
    return host, int(port)


def local_address(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    return join_address(_LOOPBACK_OF_WILDCARD.get(host, host), port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Open a listening socket. If that fails, the error names `flag` as the remedy."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        dual_stack = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=dual_stack)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause = f"the port is in use. Stop what holds it, or choose another with {flag}"
        elif error.errno == errno.EACCES:
            cause = f"this user may not open that port. Choose another with {flag}"
        else:
            cause = f"{error.strerror}. --host must be an address of this machine"
        raise ListenError(f"cannot listen on {join_address(host, port)}: {cause}.") from error


def check_port(host: str, port: int, flag: str) -> None:
    """Raise what `listen` would, if the port cannot be opened now."""
    listen(host, port, flag).close()


def reserve(listener: socket.socket) -> int:
    """Leave the listener's port in TIME_WAIT, and return it.

    For about a minute after the listener closes, a server that names the port can bind it, but the kernel
    gives it to nobody who asks for any free port.
    """
    with suppress(OSError), socket.create_connection(listener.getsockname()[:2], timeout=1):
        listener.accept()[0].close()
    return int(listener.getsockname()[1])


@contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback port for a server that starts later, or more than once.

    On Linux it stays reserved for the whole block, and elsewhere for as long as `reserve` says.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = reserve(listener)
    with socket.socket() as holder:
        if sys.platform == "linux":  # where a server may share its port with a socket that does not listen
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", port))
        yield port

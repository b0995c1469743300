"""Keeps other hosts from the sockets of a library that always listens on every interface."""

import os
import socket
from contextlib import suppress


def check_support() -> None:
    """Raises `OSError` if `restrict_listeners` could not work."""
    with socket.socket() as probe:
        try:
            _restrict(probe)
        except OSError as error:
            raise OSError(
                f"cannot keep Mooncake's client on loopback ({error.strerror}); that needs Linux "
                "5.7, or else baton node with a --host that other hosts may reach"
            ) from error


def restrict_listeners() -> None:
    """Makes every TCP socket on which this process listens accept only from the loopback device."""
    for name in os.listdir("/proc/self/fd"):
        if (connection := _copy_socket(int(name))) is None:
            continue
        with connection:
            is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                _restrict(connection)


def _copy_socket(descriptor: int) -> socket.socket | None:
    """Returns None if the descriptor is no socket, or has been closed."""
    with suppress(OSError):
        copy = os.dup(descriptor)
        try:
            return socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
    return None


def _restrict(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")

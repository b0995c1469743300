"""Where a process listens, and what it tells its peers to call."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    host: str = LOOPBACK
    port: int = 0  # picks one
    advertised_host: str = LOOPBACK

    @property
    def bound(self) -> str:
        return with_port(self.host, self.port)

    @property
    def advertised(self) -> str:
        return with_port(self.advertised_host, self.port)


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int = 0, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=backlog, dualstack_ipv6=host == "::"
    )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False

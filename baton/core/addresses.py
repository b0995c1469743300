"""Network addresses: where a process listens, and what it tells its peers to call."""

from dataclasses import dataclass
from ipaddress import ip_address

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    """The host and port that a server binds, and the host by which its peers reach it."""

    host: str = LOOPBACK
    port: int = 0  # 0 lets the system pick one
    advertised_host: str = LOOPBACK

    @property
    def bound(self) -> str:
        return with_port(self.host, self.port)

    @property
    def advertised(self) -> str:
        return with_port(self.advertised_host, self.port)


def with_port(host: str, port: int) -> str:
    """Returns `host:port`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False

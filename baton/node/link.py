"""The ZeroMQ link between a front and its rank 0, over Unix sockets in the node's own folder."""

from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import zmq

SocketT = TypeVar("SocketT", bound=zmq.Socket[Any])


class Kind(Enum):
    MAIL = b"mail"  # either way: an envelope from or for the peer
    CLOSE = b"close"  # either way: the peer's stream has ended, or must end
    DIAL = b"dial"  # to the front: open a stream to this address


class Frame(NamedTuple):
    kind: Kind
    peer: str
    body: bytes = b""

    def to_parts(self) -> list[bytes]:
        return [self.kind.value, self.peer.encode(), self.body]

    @classmethod
    def from_parts(cls, parts: list[bytes]) -> Self:
        kind, peer, body = parts
        return cls(Kind(kind), peer.decode(), body)


def to_rank(folder: Path) -> str:
    return f"ipc://{folder}/down"


def to_front(folder: Path) -> str:
    return f"ipc://{folder}/up"


def unbounded(socket: SocketT) -> SocketT:
    """Neither side may ever block on the other, while sending or at exit."""
    socket.set_hwm(0)
    socket.setsockopt(zmq.LINGER, 0)
    return socket

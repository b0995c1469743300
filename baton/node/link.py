"""The ZeroMQ link between a front and its rank 0, over Unix sockets in the node's own folder."""

from enum import Enum
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple, Self, TypeVar

import zmq

SocketT = TypeVar("SocketT", bound=zmq.Socket[Any])

_HEADER = Struct("<BI")  # the kind, and the size of the peer's name


class Kind(Enum):
    MAIL = 1  # either way: an envelope from or for the peer
    CLOSE = 2  # either way: the peer's stream has ended, or must end
    DIAL = 3  # to the front: open a stream to this address
    PULSE = 4  # to the front, every second: an envelope of its NodeInfo and NodeStatus
    DRAINED = 5  # to the front: the node was told to leave, and has nothing more to say


class Frame(NamedTuple):
    kind: Kind
    peer: str
    body: bytes = b""

    def to_bytes(self) -> bytes:
        """One part, since each call into ZeroMQ may hand the GIL to another thread."""
        peer = self.peer.encode()
        return b"".join((_HEADER.pack(self.kind.value, len(peer)), peer, self.body))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        kind, peer_bytes = _HEADER.unpack_from(data)
        body_at = _HEADER.size + peer_bytes
        return cls(Kind(kind), data[_HEADER.size : body_at].decode(), data[body_at:])


def to_rank(folder: Path) -> str:
    return f"ipc://{folder}/down"


def to_front(folder: Path) -> str:
    return f"ipc://{folder}/up"


def unbounded(socket: SocketT) -> SocketT:
    """Neither side may ever block on the other, while sending or at exit."""
    socket.set_hwm(0)
    socket.setsockopt(zmq.LINGER, 0)
    return socket

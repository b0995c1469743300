"""The ZeroMQ link between a node's front process and its rank 0.

It runs over two Unix sockets in the node's private folder, one for each direction.
"""

from enum import Enum
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple, Self, TypeVar

import zmq

SocketT = TypeVar("SocketT", bound=zmq.Socket[Any])

_HEADER = Struct("<BI")  # the kind, and the size of the peer's name


class FrameKind(Enum):
    """What a frame on the link carries."""

    DATA = 1  # either way: an envelope from or for the peer
    CLOSE = 2  # either way: the peer's stream has ended, or must end
    DIAL = 3  # to the front: open a stream to this address
    HEARTBEAT = 4  # to the front: an envelope with the NodeInfo and the NodeStatus
    DRAINED = 5  # to the front: the node was told to leave, and has sent its last message


class Frame(NamedTuple):
    """One message on the link. `peer` names the gRPC stream that it concerns."""

    kind: FrameKind
    peer: str
    body: bytes = b""

    def to_bytes(self) -> bytes:
        """Encodes the frame as a single part, since each ZeroMQ call may give up the GIL."""
        peer = self.peer.encode()
        return b"".join((_HEADER.pack(self.kind.value, len(peer)), peer, self.body))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        kind, peer_bytes = _HEADER.unpack_from(data)
        body_start = _HEADER.size + peer_bytes
        return cls(FrameKind(kind), data[_HEADER.size : body_start].decode(), data[body_start:])


def rank_address(folder: Path) -> str:
    return f"ipc://{folder}/down"


def front_address(folder: Path) -> str:
    return f"ipc://{folder}/up"


def unbounded(socket: SocketT) -> SocketT:
    """Configures a socket never to block on its peer, either when it sends or at exit."""
    socket.set_hwm(0)
    socket.setsockopt(zmq.LINGER, 0)
    return socket

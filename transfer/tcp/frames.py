"""What goes over a `tcp` connection. Numbers are little-endian.

The pool's side sends a random challenge, the writer its proof, and the pool's side `ACK`. Then the
writer sends frames, and gets an `ACK` for each once it has landed:

    first region, regions, offset in a block, size, count     5 x uint32
    the grant of each block                                 count x uint64
    the blocks                                              count x int32
    the bytes                                               [regions, count, size]
"""

import hmac
import socket
import struct
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from baton.core.pool_spec import PoolSpec

ACK = b"\x06"
CHALLENGE_BYTES = 16
PROOF_BYTES = 32
HEADER = struct.Struct("<5I")


def proof(token: str, challenge: bytes, pool_id: bytes) -> bytes:
    """Shows the cluster token without sending it, and that the writer means this very pool."""
    return hmac.digest(token.encode(), challenge + pool_id, "sha256")


def read_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionResetError("the peer closed the connection")
        data += part
    return bytes(data)


class Frame(NamedTuple):
    """All of a frame but its bytes."""

    regions: range
    offset: int
    size: int
    grants: NDArray[np.uint64]
    blocks: NDArray[np.int32]

    def to_bytes(self) -> bytes:
        regions, offset, size, grants, blocks = self
        header = HEADER.pack(regions.start, len(regions), offset, size, len(blocks))
        return header + grants.astype("<u8").tobytes() + blocks.astype("<i4").tobytes()

    @classmethod
    def read(cls, connection: socket.socket, spec: PoolSpec) -> Self:
        """Raises ValueError, before it allocates anything, for a frame that is not in the pool."""
        first, regions, offset, size, count = HEADER.unpack(read_exactly(connection, HEADER.size))
        widths = {region.block_bytes for region in spec.regions[first : first + regions]}
        if first + regions > len(spec.regions) or len(widths) != 1:
            raise ValueError(f"there is no run of {regions} like regions from {first}")
        if not 0 < size <= widths.pop() - offset:
            raise ValueError(f"{size} bytes from {offset} are not inside a block")
        if not 0 < count <= spec.num_blocks:
            raise ValueError(f"{count} blocks do not fit a pool of {spec.num_blocks}")
        grants = np.frombuffer(read_exactly(connection, 8 * count), "<u8")
        blocks = np.frombuffer(read_exactly(connection, 4 * count), "<i4")
        return cls(range(first, first + regions), offset, size, grants, blocks)

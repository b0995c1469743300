"""The wire format of the `tcp` transport. Numbers are little-endian.

The receiver sends a random challenge. The writer answers with a proof of the cluster token for the
pool's id, and the receiver sends `ACK`. Then the writer sends frames, and gets an `ACK` for each
once it has landed:

    first region, regions, offset in a block, size, count   5 x uint32
    the grant of each block                                 count x uint64
    the block ids                                           count x int32
    the payload                                             [regions, count, size] bytes
"""

import socket
import struct
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from baton.core.pool_spec import PoolSpec

ACK = b"\x06"
HEADER = struct.Struct("<5I")


def read_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionResetError("the peer closed the connection")
        data += part
    return bytes(data)


class Frame(NamedTuple):
    """The header of a frame: where in the pool its payload belongs, and under which grants."""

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
        """Reads a header. Raises `ValueError`, before allocating, if it does not fit the pool."""
        first, regions, offset, size, count = HEADER.unpack(read_exactly(connection, HEADER.size))
        if not spec.is_run(range(first, first + regions)):
            raise ValueError(f"there is no run of {regions} equal regions from {first}")
        if not 0 < size <= spec.regions[first].block_bytes - offset:
            raise ValueError(f"{size} bytes from {offset} are not inside a block")
        if not 0 < count <= spec.num_blocks:
            raise ValueError(f"{count} blocks do not fit a pool of {spec.num_blocks}")
        grants = np.frombuffer(read_exactly(connection, 8 * count), "<u8")
        blocks = np.frombuffer(read_exactly(connection, 4 * count), "<i4")
        return cls(range(first, first + regions), offset, size, grants, blocks)

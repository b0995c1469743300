"""What a rank and its store process tell each other, and how their staging memory is laid out.

The first message is a `StoreConfig`. Then the rank sends `StoreCommand`s, whose blocks are slots of
the staging memory, and the process answers each with a `StoreReply`, in any order.
"""

import struct
from dataclasses import dataclass
from functools import cached_property

from msgspec import msgpack

from baton.core.kv import KVLayout
from baton.core.kv_store import HEADER_BYTES, READ_BUFFERS, WRITE_BUFFERS, blocks_per_buffer
from baton.core.shard import Shard

LENGTH = struct.Struct("<I")  # of the MessagePack that follows


@dataclass(frozen=True)
class StoreConfig:
    """All that one rank needs in order to use the store."""

    location: str  # the value of `--kv-store`
    size_bytes: int  # a folder's limit, or the memory that this rank lends to Mooncake
    model: str  # the id of the checkpoint that the node started from
    layout: KVLayout
    shard: Shard
    own_host: str  # by which other hosts reach this one
    on_gpu: bool = False  # the staging memory is then pinned

    @cached_property
    def slot_bytes(self) -> int:
        return HEADER_BYTES + self.layout.block_bytes(self.shard)

    @cached_property
    def buffer_slots(self) -> int:
        return blocks_per_buffer(self.layout, self.shard)

    @property
    def staging_bytes(self) -> int:
        return (READ_BUFFERS + WRITE_BUFFERS) * self.buffer_slots * self.slot_bytes


def frame(message: object) -> bytes:
    body = msgpack.encode(message)
    return LENGTH.pack(len(body)) + body

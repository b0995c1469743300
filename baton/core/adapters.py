"""A cluster's LoRA adapters, and the messages by which routers and nodes share them.

An adapter's config and weights travel as one *archive*, whose SHA-256 is the adapter's digest.
"""

from dataclasses import dataclass

from baton.core.request import Adapter

# An archive travels in chunks of this size. Rank 0 decodes each between two turns of its scheduler.
CHUNK_BYTES = 1 << 20
# The error of a `WriteAdapter` whose archive the node has, or is being sent by another router.
ALREADY_SENT = "it has this adapter, or is being sent it"


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    """The version of an adapter that its name stands for."""

    name: str
    digest: str
    version: str  # the name that users see for this version
    rank: int
    size_bytes: int  # of its archive
    source: str = ""  # the folder or the hub name that it was read from; "" if it was uploaded
    loaded_unix_s: float = 0.0
    is_from_flag: bool = False  # `--lora-modules` loaded it, and no operator's call


@dataclass(frozen=True, slots=True)
class AdapterCatalog:
    """The adapters that new requests can name.

    Routers and nodes keep and pass on the one with the highest number, so it outlives any of them.
    """

    number: int = 0
    adapters: tuple[AdapterInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class AdaptersInUse:
    """Tells a node which catalog a router acts on, and which other versions it still needs."""

    catalog_number: int = 0
    digests: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class StoredAdapters:
    """Tells a router all the versions that a node's ranks have in host memory, and so can run."""

    digests: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class AdapterSlotStatus:
    """What a node's adapter slots hold, and which adapters have sequences to run."""

    digests: tuple[str, ...] = ()  # in the slots, in use or not
    running: tuple[Adapter, ...] = ()
    waiting: tuple[Adapter, ...] = ()  # for a slot
    loads: int = 0  # copies into a slot so far


@dataclass(frozen=True, slots=True)
class WriteAdapter:
    """Gives a node the next chunk of an archive."""

    number: int
    digest: str
    offset: int
    data: bytes


@dataclass(frozen=True, slots=True)
class AddAdapter:
    """Has a node check the archive that it was sent, and prepare the adapter on every rank."""

    number: int
    digest: str


@dataclass(frozen=True, slots=True)
class ReadAdapter:
    """Asks a node for a chunk of an archive that it stores."""

    number: int
    digest: str
    offset: int


@dataclass(frozen=True, slots=True)
class RemoveAdapter:
    """Has a node's ranks free all that they have of an adapter. The node alone decides that."""

    digest: str


AdapterCall = WriteAdapter | AddAdapter | ReadAdapter
AdapterTask = AdapterCall | RemoveAdapter

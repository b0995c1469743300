"""The line between rank 0 and one of the others: a socket that carries plain data, in order."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import AuthenticationError, connection
from threading import Lock
from typing import TypeVar, get_args

from msgspec import Raw, msgpack

from baton.core import packed_ids
from baton.core.desired_state import DesiredState
from baton.core.errors import BatonError
from baton.core.kv_transfer import KVTransfer, PoolHandle, TransferEvent
from baton.core.node import ProcessId
from baton.core.weight_updates import WeightUpdateRequest
from baton.engine.step import Step
from baton.kv_cache.tiers.base import Swap
from baton.node.events import AllowWrites, CloseChannel, ForbidWrites, SwapDone
from baton.node.executor.protocols import WorkerReply
from baton.wire import sockets

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Hello:
    rank: int
    process: ProcessId
    terms: dict[str, str]  # what has to be the same on every rank, by the name that users know


@dataclass(frozen=True, slots=True)
class Welcome:
    store_port: int
    refusal: str | None = None


@dataclass(frozen=True, slots=True)
class Open:
    peer: str
    pool: PoolHandle


@dataclass(frozen=True, slots=True)
class Ship:
    """For the next step that has a hook."""

    transfers: tuple[KVTransfer, ...]


@dataclass(frozen=True, slots=True)
class Run:
    step: Step
    has_hook: bool


@dataclass(frozen=True, slots=True)
class Barrier:
    """It comes back once the messager has followed every order before it."""


Order = (
    AllowWrites
    | ForbidWrites
    | Open
    | CloseChannel
    | Ship
    | Run
    | Swap
    | DesiredState
    | WeightUpdateRequest
    | Barrier
)
WorkerMessage = Hello | Welcome | Order | WorkerReply | SwapDone | TransferEvent

# A request's token ids are the one type that needs these hooks.
_WRITER = msgpack.Encoder(enc_hook=packed_ids.PackedIds.tobytes)
_READERS = {
    kind.__name__: msgpack.Decoder(kind, dec_hook=lambda _, data: packed_ids.from_bytes(data))
    for kind in get_args(WorkerMessage)
}
_FRAME = msgpack.Decoder(tuple[str, Raw])


class WorkerChannel:
    """Any thread may send. When the far end is gone, both directions raise `BatonError`."""

    def __init__(self, connected: socket.socket, far_end: str) -> None:
        self.far_end = far_end
        self._socket = connected
        self._frames = connection.Connection(connected.dup().detach())
        self._lock = Lock()
        connected.settimeout(None)
        if connected.family is not socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):  # a host that vanishes closes nothing
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)

    def authenticate(self, token: str, is_first: bool, timeout_s: float) -> bool:
        """Whether both ends have the token. They must differ in `is_first`."""
        turns = connection.deliver_challenge, connection.answer_challenge
        try:
            with sockets.deadline(self._socket, timeout_s):
                for turn in turns if is_first else reversed(turns):
                    turn(self._frames, f"crew {token}".encode())
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return False
        return True

    def send(self, word: WorkerMessage) -> None:
        data = _WRITER.encode((type(word).__name__, word))
        with self._lock, self._explained():
            self._frames.send_bytes(data)

    def receive(self) -> WorkerMessage:
        with self._explained():
            kind, body = _FRAME.decode(self._frames.recv_bytes())
        word: WorkerMessage = _READERS[kind].decode(body)
        return word

    def expect(self, kind: type[T]) -> T:
        word = self.receive()
        assert isinstance(word, kind)
        return word

    def close(self) -> None:
        self._frames.close()
        self._socket.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            raise BatonError(f"{self.far_end} is gone") from error

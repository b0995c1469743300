"""Numbers a node's commands to the store, and merges the replies of its ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from baton.core.kv_sources import WantedPrefix
from baton.core.kv_store import StoreCommand, StoreCopied, StoreOp, StoreReply
from baton.node.event_bus import Effects, EventBus

OnReply = Callable[[StoreReply], Effects | None]
_DELETIONS = (StoreOp.CLEAR, StoreOp.REMOVE)


@dataclass
class _Call:
    """A command that some rank has yet to answer."""

    op: StoreOp
    on_reply: OnReply
    on_copied: Callable[[], None]
    num_copied: int = 0
    replies: list[StoreReply] = field(default_factory=list)


class StoreCalls:
    """Presents all ranks as one. A block counts as found, read or written only if it is on all."""

    def __init__(self, num_ranks: int) -> None:
        self.damaged_entries = self.errors = 0
        self.deletions_in_flight = 0
        self._num_ranks = num_ranks
        self._numbers = count()
        self._calls: dict[int, _Call] = {}

    def register(self, bus: EventBus) -> None:
        bus.on_event(StoreCopied, self._on_copied)
        bus.on_event(StoreReply, self._on_reply)

    def new(
        self,
        op: StoreOp,
        on_reply: OnReply,
        keys: Sequence[bytes] = (),
        blocks: Sequence[int] = (),
        wanted: WantedPrefix | None = None,
        on_copied: Callable[[], None] = lambda: None,
    ) -> StoreCommand:
        """Returns a command, which the caller must yield."""
        command = StoreCommand(next(self._numbers), op, tuple(keys), tuple(blocks), wanted)
        self._calls[command.number] = _Call(op, on_reply, on_copied)
        self.deletions_in_flight += op in _DELETIONS
        return command

    def _on_copied(self, event: StoreCopied) -> None:
        call = self._calls[event.number]
        call.num_copied += 1
        if call.num_copied == self._num_ranks:
            call.on_copied()

    def _on_reply(self, reply: StoreReply) -> Effects:
        call = self._calls[reply.number]
        call.replies.append(reply)
        if len(call.replies) == self._num_ranks:
            del self._calls[reply.number]
            self.deletions_in_flight -= call.op in _DELETIONS
            merged = _merge(call.replies) if self._num_ranks > 1 else reply
            self.damaged_entries += merged.damaged_entries
            self.errors += bool(merged.error)
            yield from call.on_reply(merged) or ()


def _merge(replies: list[StoreReply]) -> StoreReply:
    return StoreReply(
        replies[0].number,
        bytes(map(min, *(each.done for each in replies))),
        min(each.end for each in replies),
        sum(each.damaged_entries for each in replies),
        max(each.time_s for each in replies),
        next((each.error for each in replies if each.error), None),
    )

"""Keeps a node's copy of the adapter catalog, and decides which adapters its ranks store.

A node without `--enable-lora` stores none. It still passes on the catalog, and the routers' word
that they act on it.
"""

from baton.core.adapters import (
    ALREADY_SENT,
    AdapterCatalog,
    AdaptersInUse,
    AdapterTask,
    AddAdapter,
    ReadAdapter,
    RemoveAdapter,
    StoredAdapters,
    WriteAdapter,
)
from baton.core.messages import CallReply, Command, CommandType, Subscribe
from baton.engine.adapter_slots import AdapterSlots
from baton.engine.outcomes import SequenceFailed
from baton.engine.scheduler import Scheduler
from baton.node.event_bus import Effects, EventBus
from baton.node.events import PeerLost, Send, Tick, WorkerTask, WorkerTaskDone
from baton.node.internal_events import Broadcast, EngineOutcomes

_NOT_STORED = "the node does not have the adapter"
_NOT_BEGUN = "the start of the archive did not come on this stream"


class AdapterKeeper:
    """Passes archives between routers and the ranks, and frees the versions that nothing needs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        gate = scheduler.gate
        self._slots = gate if isinstance(gate, AdapterSlots) else None
        self._stored = self._slots.stored if self._slots else set()
        self._catalog = AdapterCatalog()
        self._routers: dict[str, AdaptersInUse] = {}
        self._waiting_calls: list[tuple[str, int]] = []  # each a peer and a number
        self._writers: dict[str, str] = {}  # by digest: the peer that is sending the archive
        self._adding: set[str] = set()  # the digests that the ranks are preparing

    def register(self, bus: EventBus) -> None:
        bus.on_message(Subscribe, self._on_subscribe)
        bus.on_message(AdapterCatalog, self._on_catalog)
        bus.on_message(AdaptersInUse, self._on_adapters_in_use)
        bus.on_command(CommandType.WAIT_CATALOG, self._on_wait_catalog)
        bus.on_message(WriteAdapter, self._on_write)
        bus.on_message(AddAdapter, self._on_add)
        bus.on_message(ReadAdapter, self._on_read)
        bus.on_event(WorkerTaskDone, self._on_task_done)
        bus.on_event(PeerLost, self._on_peer_lost)
        if self._slots:
            bus.on_event(Tick, self._on_tick)

    # The catalog.

    def _on_subscribe(self, router: str, _: Subscribe) -> Effects:
        self._routers[router] = AdaptersInUse()
        if self._stored:
            yield Send(router, self._stored_adapters())
        if self._catalog.number:
            yield Send(router, self._catalog)

    def _on_catalog(self, _: str, catalog: AdapterCatalog) -> Effects:
        if catalog.number > self._catalog.number:
            self._catalog = catalog
            yield Broadcast(catalog)

    def _on_adapters_in_use(self, router: str, in_use: AdaptersInUse) -> Effects:
        if router in self._routers:
            self._routers[router] = in_use
            yield from self._free_unused()
            yield from self._answer_waiting_calls()

    def _on_wait_catalog(self, peer: str, command: Command) -> Effects:
        self._waiting_calls.append((peer, command.number))
        yield from self._answer_waiting_calls()

    @property
    def _routers_have_catalog(self) -> bool:
        return all(each.catalog_number == self._catalog.number for each in self._routers.values())

    def _answer_waiting_calls(self) -> Effects:
        if self._routers_have_catalog:
            calls, self._waiting_calls = self._waiting_calls, []
            for peer, number in calls:
                yield Send(peer, CallReply(number))

    # Archives.

    def _on_write(self, peer: str, write: WriteAdapter) -> Effects:
        digest, error = write.digest, None
        if not self._slots:
            error = "it lacks --enable-lora"
        elif self._writers.get(digest, peer) != peer or digest in self._adding | self._stored:
            error = ALREADY_SENT
        elif write.offset and digest not in self._writers:
            error = _NOT_BEGUN
        else:
            self._writers[digest] = peer
        yield Send(peer, CallReply(write.number, error)) if error else WorkerTask(write, peer)

    def _on_add(self, peer: str, add: AddAdapter) -> Effects:
        if self._writers.get(add.digest) != peer:
            yield Send(peer, CallReply(add.number, _NOT_BEGUN))
            return
        del self._writers[add.digest]
        self._adding.add(add.digest)
        yield WorkerTask(add, peer)

    def _on_read(self, peer: str, read: ReadAdapter) -> Effects:
        if read.digest in self._stored:
            yield WorkerTask(read, peer)
        else:
            yield Send(peer, CallReply(read.number, _NOT_STORED))

    def _on_task_done(self, done: WorkerTaskDone) -> Effects:
        task = done.task.request
        if not isinstance(task, AdapterTask) or isinstance(task, RemoveAdapter):
            return
        if isinstance(task, AddAdapter):
            self._adding.remove(task.digest)
            if done.error:  # some ranks may have taken it
                yield WorkerTask(RemoveAdapter(task.digest))
            else:
                self._stored.add(task.digest)
                yield Broadcast(self._stored_adapters())
        yield Send(done.task.peer, CallReply(task.number, done.error, done.result))

    def _on_peer_lost(self, event: PeerLost) -> Effects:
        for digest in [each for each, peer in self._writers.items() if peer == event.peer]:
            del self._writers[digest]
            yield WorkerTask(RemoveAdapter(digest))
        if self._routers.pop(event.peer, None):
            yield from self._answer_waiting_calls()

    def _stored_adapters(self) -> StoredAdapters:
        return StoredAdapters(tuple(sorted(self._stored)))

    # Freeing.

    def _on_tick(self, _: Tick) -> Effects:
        yield from self._free_unused()
        # A grant can outlast its router's request, and so start after its adapter was freed.
        for sequence in list(self._scheduler.running):
            adapter = sequence.request.adapter
            if adapter and adapter.digest not in self._stored and not sequence.released:
                self._scheduler.release(sequence)
                yield EngineOutcomes([SequenceFailed(sequence, _NOT_STORED, is_permanent=False)])

    def _free_unused(self) -> Effects:
        # A router on an older catalog may still give its versions to new requests.
        if not (self._slots and self._routers_have_catalog):
            return
        unused = self._stored - {adapter.digest for adapter in self._catalog.adapters}
        unused.difference_update(*(in_use.digests for in_use in self._routers.values()))
        if unused:
            adapters = (sequence.request.adapter for sequence in self._scheduler.live_sequences())
            unused -= {adapter.digest for adapter in adapters if adapter}
        for digest in sorted(unused):
            self._slots.remove(digest)
            yield WorkerTask(RemoveAdapter(digest))
        if unused:
            yield Broadcast(self._stored_adapters())

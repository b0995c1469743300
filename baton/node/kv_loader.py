"""Gets the KV that new sequences lack from the sources that their requests name.

A load only fills the prefix cache. Its sequences wait outside the steps, and are matched again when
it ends, however it ends. A load waits for no other request, here or at its source, so no cycle of
waits can form.
"""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from baton.core.cache_sources import CacheSource
from baton.core.engine_stats import EngineStats
from baton.core.kv_sources import PrefixSource
from baton.core.liveness import HEARTBEAT_S
from baton.core.node import NodeInfo
from baton.core.rates import STORE
from baton.engine.outcomes import SequenceFailed
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.kv_cache.loads import LoadBlocks, LoadPlan
from baton.node.event_bus import Effects, EventBus
from baton.node.events import SwapDone, Tick
from baton.node.internal_events import EngineOutcomes, EvictRequests, LoadDone, LoadTimed
from baton.node.kv_source import KVLoad, KVSource
from baton.node.lifecycle import QUARANTINE_REASON

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Load:
    """A load that has its blocks and has not ended."""

    spec: KVLoad
    source: KVSource
    blocks: LoadBlocks
    keys: frozenset[bytes]
    owner: Sequence  # whose blocks it has borrowed
    timeout_s: float
    deadline_s: float
    awaited_swaps: int  # which may save what its blocks held before. It starts after these
    is_started: bool = False


@dataclass(eq=False)
class _Waiter:
    """The progress of a sequence in `Scheduler.loading`."""

    sources: deque[PrefixSource]  # that it has yet to use, from the current one
    deadline_s: float | None = None  # for the current source
    load: _Load | None = None
    keys: Iterable[bytes] = ()  # that it wanted when it began to wait for that load

    def next_source(self) -> None:
        self.sources.popleft()
        self.deadline_s = None


class KVLoader:
    """Lets each of a sequence's sources in turn extend its prefix, and then starts the sequence."""

    def __init__(self, info: NodeInfo, scheduler: Scheduler, sources: Iterable[KVSource]) -> None:
        self._layout = info.fingerprint.layout
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._sources = tuple(sources)
        self._numbers = count()
        self._loads: dict[int, _Load] = {}  # by number
        self._waiters: dict[Sequence, _Waiter] = {}  # oldest first
        self._now_s = 0.0
        self._loaded_tokens = {CacheSource.PEER: 0, CacheSource.STORE: 0}
        self._failed_loads = 0

    def register(self, bus: EventBus) -> None:
        """Call it after the roles' `register`, so that they evict their sequences first."""
        for source in self._sources:
            source.register(bus)
        bus.on_event(LoadDone, self._on_load_done)
        bus.on_event(SwapDone, self._on_swap_done)
        bus.on_event(Tick, self._on_tick)
        bus.on_event(EvictRequests, lambda _: self._cancel_unwanted())

    def advance(self) -> Effects:
        """Gives each loading sequence a load to wait for, or else starts the sequence."""
        loading, waiters = self._scheduler.loading, self._waiters
        # A load may end as it starts, which makes its sequences ready again.
        while ready := [each for each in loading if not (each in waiters and waiters[each].load)]:
            for sequence in ready:
                if sequence in loading:
                    yield from self._use_next_source(sequence)

    def add_stats(self, stats: EngineStats) -> None:
        stats.peer_hit_tokens = self._loaded_tokens[CacheSource.PEER]
        stats.store_hit_tokens = self._loaded_tokens[CacheSource.STORE]
        stats.failed_loads = self._failed_loads

    def _use_next_source(self, sequence: Sequence) -> Effects:
        waiter = self._waiters.setdefault(sequence, _Waiter(deque(sequence.prefix_sources)))
        while waiter.sources:
            named = waiter.sources[0]
            if waiter.deadline_s is None:
                waiter.deadline_s = self._deadline_s(named)
            if plan := self._kv_cache.loads.plan(sequence, named.num_tokens):
                waiter.keys = plan.keys
                overlapping = (x for x in self._loads.values() if not x.keys.isdisjoint(plan.keys))
                waiter.load = next(overlapping, None)
                if waiter.load:
                    return
                if load := self._new_load(sequence, named, plan):
                    waiter.load, waiter.deadline_s = load, load.deadline_s
                    yield from self._kv_cache.take_swaps()
                    load.awaited_swaps = self._kv_cache.swaps_in_flight
                    yield from self._start_if_ready(load)
                    return
            waiter.next_source()
        del self._waiters[sequence]
        self._scheduler.end_loading(sequence)

    def _new_load(self, sequence: Sequence, named: PrefixSource, plan: LoadPlan) -> _Load | None:
        source = next((x for x in self._sources if x.can_load(named.name, plan.wanted)), None)
        if not (source and (blocks := self._kv_cache.loads.hold(sequence, plan))):
            return None
        spec = KVLoad(next(self._numbers), named.name, plan.wanted, blocks.targets)
        keys, deadline_s = frozenset(plan.keys), self._deadline_s(named)
        load = _Load(spec, source, blocks, keys, sequence, named.timeout_s, deadline_s, 0)
        self._loads[spec.number] = load
        return load

    def _deadline_s(self, named: PrefixSource) -> float:
        """The next tick also counts the time since the last one, which has passed already."""
        return self._now_s + HEARTBEAT_S + named.timeout_s

    def _start_if_ready(self, load: _Load) -> Effects:
        if not load.awaited_swaps:
            load.is_started = True
            yield from load.source.start(load.spec)

    def _on_swap_done(self, _: SwapDone) -> Effects:
        for load in [load for load in self._loads.values() if not load.is_started]:
            load.awaited_swaps -= 1
            yield from self._start_if_ready(load)

    def _on_load_done(self, done: LoadDone) -> Effects:
        if load := self._loads.pop(done.number, None):
            yield from self._end(load, done)

    def _on_tick(self, tick: Tick) -> Effects:
        self._now_s += tick.elapsed_s
        for load in [load for load in self._loads.values() if load.deadline_s <= self._now_s]:
            size_bytes = len(load.spec.blocks) * self._layout.block_bytes()
            yield LoadTimed(load.spec.source, size_bytes, load.timeout_s)
            yield from self._cancel(load, f"it took more than {load.timeout_s:g} s")
        for waiter in self._waiters.values():  # those that wait for the load of another
            if waiter.deadline_s is not None and waiter.deadline_s <= self._now_s:
                waiter.load = None
                waiter.next_source()
        yield from self._cancel_unwanted()

    def _cancel_unwanted(self) -> Effects:
        """Cancels the loads whose sequences have all ended.

        That is left until a tick, since a load that ends by itself needs no quarantine.
        """
        loading = self._scheduler.loading
        self._waiters = {each: waiter for each, waiter in self._waiters.items() if each in loading}
        awaited = {waiter.load for waiter in self._waiters.values()}
        for load in [load for load in self._loads.values() if load not in awaited]:
            yield from self._cancel(load)

    def _cancel(self, load: _Load, error: str | None = None) -> Effects:
        del self._loads[load.spec.number]
        if load.is_started:
            yield from load.source.cancel(load.spec)
        yield from self._end(load, LoadDone(load.spec.number, error=error))

    def _end(self, load: _Load, done: LoadDone) -> Effects:
        """Caches what has arrived, and matches the load's sequences again. Each load ends here."""
        name, wanted = load.spec.source, load.spec.wanted
        if done.error:
            self._failed_loads += 1
            log.warning("could not load KV from %s: %s", name, done.error)
        end = self._kv_cache.loads.finish(wanted, load.blocks, done.keys)
        if any(done.keys):
            source = CacheSource.STORE if name == STORE else CacheSource.PEER
            start = wanted.start * self._layout.block_size
            load.owner.sources.add(source, start, end)
            self._loaded_tokens[source] += end - start
        missing = load.keys.difference(done.keys)
        waiting = [each for each, waiter in self._waiters.items() if waiter.load is load]
        for sequence in sorted(waiting, key=lambda each: each is not load.owner):
            waiter, is_owner = self._waiters[sequence], sequence is load.owner
            waiter.load = None
            if is_owner or (waiter.sources[0].name == name and not missing.isdisjoint(waiter.keys)):
                waiter.next_source()
            if not sequence.released:
                yield from self._match_again(sequence, end if is_owner else 0)
            if sequence not in self._scheduler.loading:
                del self._waiters[sequence]

    def _match_again(self, sequence: Sequence, loaded_until: int) -> Effects:
        """A sequence that finds too few blocks waits as a preempted one, but not for a quarantine.

        That lasts as long as a peer is frozen, and meanwhile another node could run the request.
        """
        has_blocks = self._scheduler.match_again(sequence, loaded_until)
        if not has_blocks and self._scheduler.is_blocked_by_quarantine(sequence):
            self._scheduler.release(sequence)
            yield EngineOutcomes([SequenceFailed(sequence, QUARANTINE_REASON, is_permanent=False)])

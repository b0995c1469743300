"""Decides which LoRA adapters are in the device's slots, and time-slices those that do not fit."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from baton.core.adapters import AdapterSlotStatus
from baton.core.engine_stats import EngineStats
from baton.core.request import Adapter
from baton.engine.sequence import Sequence
from baton.engine.step import NO_ADAPTER, AdapterLoad, Step
from baton.engine.step_gate import ReadySequences, StepGate

# A time slice: an adapter in use keeps its slot until steps have computed this many tokens. That is
# long enough for the copy into the slot to cost little.
SLICE_TOKENS = 16_384
# A smaller step is bound by reading the weights, and so counts as this many tokens.
MIN_STEP_TOKENS = 128


@dataclass(slots=True)
class _Resident:
    """An adapter that has a slot. Times are on the clock of `AdapterSlots`."""

    slot: int
    started: int
    last_used: int


class AdapterSlots(StepGate):
    """Lets a sequence run only while its adapter has a slot.

    Adapters wait in one queue. Its head takes an empty slot, or else one that no sequence needs, or
    else that of the adapter whose slice has been over the longest. That one queues again.

    Only sequences that can run keep a slot from others, and each of their steps shortens a slice.
    So no adapter starves, and no slot waits on a peer, a grant or blocks. Steps run in order, so a
    step may overwrite a slot that the one before it reads.
    """

    def __init__(self, num_slots: int, slice_tokens: int = SLICE_TOKENS) -> None:
        self.stored: set[str] = set()  # the digests that every rank has in host memory
        self._num_slots = num_slots
        self._slice_tokens = slice_tokens
        self._clock = 0  # in tokens
        self._residents: dict[str, _Resident] = {}  # by digest, oldest first
        self._queue: list[str] = []
        self._wanted: dict[str, Adapter] = {}  # by digest: those of the sequences that could run
        self._copied: dict[int, str] = {}  # what the runner has in each slot
        self._loads = 0

    def admit(self, ready: ReadySequences) -> ReadySequences:
        adapters = [adapter for sequence, _ in ready if (adapter := sequence.request.adapter)]
        self._wanted = {each.digest: each for each in adapters if each.digest in self.stored}
        waiting = dict.fromkeys((*self._queue, *self._wanted))
        self._queue = [
            each for each in waiting if each in self._wanted and each not in self._residents
        ]
        self._fill_slots()
        if not adapters:
            return ready
        running = self._wanted.keys() & self._residents.keys()
        return [pair for pair in ready if _may_run(pair[0], running)]

    def complete(self, step: Step, sequences: Iterable[Sequence]) -> Step:
        if not self._wanted:
            return step
        self._clock += max(sum(span.size for span in step.spans), MIN_STEP_TOKENS)
        adapters = (sequence.request.adapter for sequence in sequences)
        digests = [adapter.digest if adapter else None for adapter in adapters]
        slots, loads = dict[str | None, int](), []
        for digest in filter(None, dict.fromkeys(digests)):
            resident = self._residents[digest]
            slots[digest], resident.last_used = resident.slot, self._clock
            if self._copied.get(resident.slot) != digest:
                self._copied[resident.slot] = digest
                loads.append(AdapterLoad(resident.slot, digest))
        if not slots:
            return step
        self._loads += len(loads)
        by_span = tuple([slots.get(digest, NO_ADAPTER) for digest in digests])
        return replace(step, adapter_loads=tuple(loads), adapter_slots=by_span)

    def remove(self, digest: str) -> None:
        """Forgets an adapter that no sequence uses, because the ranks are about to free it."""
        self.stored.remove(digest)
        self._residents.pop(digest, None)
        self._copied = {slot: each for slot, each in self._copied.items() if each != digest}

    def reset(self) -> None:
        self._copied.clear()

    def add_stats(self, stats: EngineStats) -> None:
        wanted, residents = self._wanted, self._residents
        running = tuple([wanted[digest] for digest in residents if digest in wanted])
        waiting = tuple([wanted[digest] for digest in self._queue])
        stats.adapter_slots = AdapterSlotStatus(tuple(residents), running, waiting, self._loads)

    def _fill_slots(self) -> None:
        while self._queue and (slot := self._vacate_slot()) is not None:
            self._residents[self._queue.pop(0)] = _Resident(slot, self._clock, self._clock)

    def _vacate_slot(self) -> int | None:
        residents = self._residents
        if len(residents) < self._num_slots:
            return min(
                set(range(self._num_slots)) - {resident.slot for resident in residents.values()}
            )
        if idle := [digest for digest in residents if digest not in self._wanted]:
            return residents.pop(min(idle, key=lambda digest: residents[digest].last_used)).slot
        oldest = next(iter(residents))
        if self._clock - residents[oldest].started < self._slice_tokens:
            return None
        self._queue.append(oldest)
        return residents.pop(oldest).slot


def _may_run(sequence: Sequence, running: Set[str]) -> bool:
    adapter = sequence.request.adapter
    return adapter is None or adapter.digest in running

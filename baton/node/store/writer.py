"""Writes the blocks that enter the prefix cache to the store, behind the steps."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import compress, islice, takewhile

from baton.core.block_hashes import HASH_BYTES
from baton.core.kv_store import WRITE_BUFFERS, StoreOp, StoreReply
from baton.engine.scheduler import Scheduler
from baton.kv_cache.block_pool import PoolJournal
from baton.node.event_bus import Effects, EventBus
from baton.node.events import StepDone, SwapDone, Tick
from baton.node.store.calls import StoreCalls

_MAX_TOUCHED_KEYS = 4096  # in one command
_MAX_HELD_SHARE = 0.125  # of the pool, for all writes together


class StoreWriter:
    """Asks the store which of the offered keys it lacks, and writes those in the order offered.

    A key that waits holds no block. Its block is held only while the ranks copy it to the host, and
    if it has been evicted by then, the write is dropped.
    """

    def __init__(self, calls: StoreCalls, scheduler: Scheduler, buffer_blocks: int) -> None:
        self.written_blocks = self.dropped_blocks = 0
        self._calls = calls
        self._scheduler = scheduler
        self._pool = pool = scheduler.kv_cache.pool
        pool.journal = self._journal = PoolJournal()
        share = int(pool.total * _MAX_HELD_SHARE / WRITE_BUFFERS)
        self._batch_blocks = max(min(buffer_blocks, share), 1)
        self._pending: set[bytes] = set()  # in either queue, or in a command
        self._unchecked: deque[bytes] = deque()
        self._missing: deque[bytes] = deque()  # from the store
        self._is_checking = False
        self._is_check_due = False  # although few keys wait
        self._awaits_device = False  # a step or a swap still fills the next block to write
        self._writes_in_flight = 0

    def register(self, bus: EventBus) -> None:
        bus.on_event(Tick, self._on_tick)
        bus.on_event(StepDone, self._on_device_progress)
        bus.on_event(SwapDone, self._on_device_progress)

    @property
    def pending_blocks(self) -> int:
        return len(self._pending)

    @property
    def must_remove(self) -> bool:
        """Whether the pool has discarded blocks that the store has yet to be told of."""
        return bool(self._journal.discarded)

    def offer(self, keys: Iterable[bytes]) -> None:
        """Has these cached blocks stored. Those that the store has count as just used there."""
        new = [key for key in dict.fromkeys(keys) if key not in self._pending]
        self._pending.update(new)
        self._unchecked += new
        if len(self._unchecked) + len(self._missing) > self._pool.total:
            # It has fallen behind eviction. Going on would write scattered blocks, which make no
            # prefix, so it starts again from the next keys.
            self._drop([*self._unchecked, *self._missing])
            self._unchecked.clear()
            self._missing.clear()

    def advance(self) -> Effects:
        """Starts the commands that are due. Call it after the turn's steps and swaps."""
        journal = self._journal
        if self.must_remove:  # they may hold NaN, and have been written before that showed
            yield self._calls.new(StoreOp.REMOVE, lambda _: None, journal.discarded)
            journal.discarded.clear()
        if journal.cached:
            self.offer(journal.cached)
            journal.cached.clear()
        if self._unchecked and not self._is_checking and self._should_check():
            yield from self._check()
        if self._missing and self._writes_in_flight < WRITE_BUFFERS and not self._awaits_device:
            yield from self._write()

    def _should_check(self) -> bool:
        """Each command costs host time, so a node that runs steps gathers keys, up to a tick.

        In a pool that is half held, the next request could evict their blocks meanwhile. Steps over
        so much KV are bound by the device, so the host has time.
        """
        return (
            self._is_check_due
            or len(self._unchecked) >= WRITE_BUFFERS * self._batch_blocks
            or 2 * self._pool.available < self._pool.total
            or not self._scheduler.steps_in_flight
        )

    def _check(self) -> Effects:
        count = min(len(self._unchecked), _MAX_TOUCHED_KEYS)
        keys = [self._unchecked.popleft() for _ in range(count)]
        self._is_checking, self._is_check_due = True, False
        yield self._calls.new(StoreOp.TOUCH, partial(self._on_checked, keys), keys)

    def _on_checked(self, keys: list[bytes], reply: StoreReply) -> None:
        self._is_checking = False
        if reply.error:
            self._drop(keys)
        else:
            self._pending.difference_update(compress(keys, reply.done))
            self._missing += (key for key in keys if key in self._pending)

    def _write(self) -> Effects:
        pool, missing = self._pool, self._missing
        # A block is cached as soon as the step or the swap that fills it has been launched.
        unsettled = self._scheduler.unsettled_hashes()
        swapping_in = self._scheduler.kv_cache.blocks_swapping_in()

        def is_settled(key: bytes) -> bool:
            return key[:HASH_BYTES] not in unsettled and pool.by_hash.get(key) not in swapping_in

        while missing and self._writes_in_flight < WRITE_BUFFERS:
            if not (batch := list(takewhile(is_settled, islice(missing, self._batch_blocks)))):
                self._awaits_device = True
                return
            keys = [key for key in batch if key in pool.by_hash]
            blocks = [pool.by_hash[key] for key in keys]
            for _ in batch:
                missing.popleft()
            self._drop([key for key in batch if key not in pool.by_hash])
            if keys:
                pool.hold(blocks)
                self._writes_in_flight += 1
                on_written, release = partial(self._on_written, keys), partial(pool.release, blocks)
                yield self._calls.new(StoreOp.WRITE, on_written, keys, blocks, on_copied=release)

    def _on_written(self, keys: list[bytes], reply: StoreReply) -> None:
        self._writes_in_flight -= 1
        self._pending.difference_update(keys)
        self.written_blocks += (count := sum(reply.done))
        self.dropped_blocks += len(keys) - count

    def _drop(self, keys: list[bytes]) -> None:
        self._pending.difference_update(keys)
        self.dropped_blocks += len(keys)

    def _on_tick(self, _: Tick) -> None:
        self._is_check_due = bool(self._unchecked)

    def _on_device_progress(self, _: StepDone | SwapDone) -> None:
        self._awaits_device = False

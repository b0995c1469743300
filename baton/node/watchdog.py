"""Detects a stalled engine, and a quarantine that keeps the node from serving."""

from baton.core.liveness import STALL_AFTER_S
from baton.engine.scheduler import Scheduler
from baton.node.event_bus import Effects, EventBus
from baton.node.events import StepDone, Tick
from baton.node.internal_events import QuarantineOverdue, WriterKilled
from baton.node.lifecycle import Lifecycle, Quarantine, Trigger

# How long the quarantine may stay over its limit before the node drains to restart.
QUARANTINE_LIMIT_S = 60.0
# How long that drain may take.
DRAIN_LIMIT_S = 60.0


class Watchdog:
    """Times the steps in flight and the quarantine, and drives those parts of the lifecycle."""

    def __init__(self, lifecycle: Lifecycle, scheduler: Scheduler) -> None:
        self._progress, self._quarantine = lifecycle.progress, lifecycle.quarantine
        self._scheduler = scheduler
        self._step_age_s = 0.0
        self._over_limit_s = 0.0

    def register(self, bus: EventBus) -> None:
        bus.on_event(Tick, self._check_progress)
        bus.on_event(Tick, self._check_quarantine)
        bus.on_event(StepDone, self._on_step_done)
        bus.on_event(WriterKilled, lambda _: self._relieve_quarantine())

    def must_restart(self, held_blocks: int) -> bool:
        """Returns True once the drain before a restart has finished or timed out."""
        return self._quarantine.state is Quarantine.RESTARTING and (
            not held_blocks or self._over_limit_s >= QUARANTINE_LIMIT_S + DRAIN_LIMIT_S
        )

    def _check_progress(self, tick: Tick) -> None:
        if self._scheduler.steps_in_flight:
            self._step_age_s += tick.elapsed_s
        if self._step_age_s > STALL_AFTER_S and self._progress.allows(Trigger.STEP_TIMED_OUT):
            self._progress.fire(Trigger.STEP_TIMED_OUT)

    def _on_step_done(self, _: StepDone) -> None:
        self._step_age_s = 0.0
        if self._progress.allows(Trigger.STEP_DONE):
            self._progress.fire(Trigger.STEP_DONE)

    def _check_quarantine(self, tick: Tick) -> Effects:
        if not self._is_over_quarantine_limit():
            self._relieve_quarantine()
            return
        self._quarantine.fire(Trigger.QUARANTINE_HIGH)
        self._over_limit_s += tick.elapsed_s
        if self._over_limit_s >= QUARANTINE_LIMIT_S:
            self._quarantine.fire(Trigger.QUARANTINE_TIMED_OUT)
            yield QuarantineOverdue(writer_silence_s=QUARANTINE_LIMIT_S / 4)

    def _relieve_quarantine(self) -> None:
        self._quarantine.fire(Trigger.QUARANTINE_RELIEVED)
        self._over_limit_s = 0.0

    def _is_over_quarantine_limit(self) -> bool:
        """The limit is half the pool, or any block that a preempted sequence needs to resume."""
        blocks = self._scheduler.kv_cache.block_counts()
        is_starved = bool(self._scheduler.preempted) and not blocks.held
        return 2 * blocks.quarantined > blocks.total or (blocks.quarantined > 0 and is_starved)

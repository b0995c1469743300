"""Decides when a node tells its routers its status and the changes to its prefix cache."""

from collections.abc import Iterable

from baton.core.messages import (
    AttemptPromptOutput,
    HandedOff,
    PrefixCacheHit,
    TokenBatch,
    TokenOutput,
)
from baton.core.node import NodeStatus
from baton.node.event_bus import EventBus
from baton.node.events import Tick

# While a node only generates, it reports after each this much time in steps.
REPORT_INTERVAL_S = 0.05

# A router draws no conclusion about the node's load or state from these.
_OUTPUTS = frozenset({TokenBatch, TokenOutput, HandedOff, PrefixCacheHit, AttemptPromptOutput})


class StatusReporter:
    """Reports at once what placement must know, and the rest at a bounded rate.

    Between two reports a router may believe that the node has a few more free blocks than it has.
    The node then refuses a request that does not fit, and a report follows the refusal.
    """

    def __init__(self, status: NodeStatus) -> None:
        self._reported = status
        self._is_heartbeat_due = False

    def register(self, bus: EventBus) -> None:
        bus.on_event(Tick, self._on_tick)

    def should_report(self, status: NodeStatus, sent: Iterable[type], is_stepping: bool) -> bool:
        """Returns True if this turn must end with a report, and then counts `status` as reported.

        `sent` has the types of the messages that the turn sends to routers. A router takes the
        status that comes with an `Accepted`, an `Ended` or a `CallReply` to show its effect.
        """
        last = self._reported
        is_due = (
            self._is_heartbeat_due
            or not _OUTPUTS.issuperset(sent)
            or _placement_fields(status) != _placement_fields(last)
            or status.free_capacity.blocks > last.free_capacity.blocks
            or status.working_s - last.working_s >= REPORT_INTERVAL_S
            or (not is_stepping and status != last)  # no later turn may come to report it
        )
        if is_due:
            self._reported, self._is_heartbeat_due = status, False
        return is_due

    def _on_tick(self, _: Tick) -> None:
        self._is_heartbeat_due = True


def _placement_fields(status: NodeStatus) -> tuple[object, ...]:
    """Returns the fields that routers act on, but for those that change with every decode step."""
    return (
        status.state,
        status.applied_state_number,
        status.running,
        status.waiting,
        status.backlog_tokens,
        status.store and status.store.loading_tokens,
        status.free_capacity.sequences,
        status.blocks.quarantined,
        status.queued_in_routers,
    )

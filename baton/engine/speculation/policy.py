"""Turns drafting off for a while when too few drafts are accepted."""

from baton.engine.speculation.base import Drafter

_MAX_BACKOFF_STEPS = 64


class SpeculationPolicy:
    """Decides which steps get drafts: each step whose drafts do not pay doubles a back-off."""

    def __init__(self) -> None:
        self._credit = 0.0  # accepted drafts per sequence, beyond the break-even
        self._backoff_steps = self._steps_to_skip = 0
        self._is_backing_off = False

    def should_draft(self) -> bool:
        """Counts one step, and returns whether it may have drafts."""
        self._steps_to_skip -= 1
        self._is_backing_off = self._steps_to_skip >= 0
        return not self._is_backing_off

    def observe(self, drafter: Drafter, sequences: int, drafted: int, accepted: int) -> None:
        """Learns from a step with drafts, which had this many sequences in all."""
        balance = self._credit + accepted / sequences - drafter.break_even(drafted / sequences)
        self._credit = min(max(balance, 0), drafter.max_credit)
        if balance >= 0:
            self._steps_to_skip = self._backoff_steps = 0
        elif not self._is_backing_off:  # a step that was launched before the back-off adds nothing
            self._backoff_steps = min(2 * self._backoff_steps + 1, _MAX_BACKOFF_STEPS)
            self._steps_to_skip, self._is_backing_off = self._backoff_steps, True

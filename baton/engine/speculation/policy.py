"""Turns drafting off for a while when too few drafts are accepted."""

from baton.engine.speculation.base import Drafter

_MAX_BACKOFF_STEPS = 64


class SpeculationPolicy:
    """Decides which steps get drafts: each step whose drafts do not pay doubles a back-off."""

    def __init__(self) -> None:
        self._credit = 0.0  # accepted drafts per sequence, beyond the break-even
        self._backoff_steps = self._steps_to_skip = 0

    def should_draft(self) -> bool:
        """Counts one step, and returns whether it may have drafts."""
        self._steps_to_skip -= 1
        return self._steps_to_skip < 0

    def observe(self, drafter: Drafter, sequences: int, drafted: int, accepted: int) -> None:
        """Learns from a step with drafts, which had this many sequences in all."""
        balance = self._credit + accepted / sequences - drafter.break_even(drafted / sequences)
        self._credit = min(max(balance, 0), drafter.max_credit)
        longer = min(2 * self._backoff_steps + 1, _MAX_BACKOFF_STEPS)
        self._steps_to_skip = self._backoff_steps = 0 if balance >= 0 else longer

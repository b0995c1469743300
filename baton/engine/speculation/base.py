"""The interface of a speculative method, on the scheduler's side."""

from collections import abc
from typing import Protocol

from baton.engine.sequence import Sequence


class Drafter(Protocol):
    """Guesses a sequence's next tokens on the host, or leaves the guess to a `Proposer`."""

    # The largest surplus of accepted drafts per sequence that counts against later misses.
    max_credit: float

    def draft(self, sequence: Sequence, count: int, batch_size: int) -> abc.Sequence[int]:
        """Returns up to `count` tokens to follow the sequence's next input token.

        A step in flight may have yet to sample that token, and to verify the drafts before it.
        `batch_size` sequences, with this one, share the host's time for the step.
        """

    def break_even(self, drafts_per_sequence: float) -> float:
        """Returns how many drafts per sequence a step must accept to be worth its extra time."""

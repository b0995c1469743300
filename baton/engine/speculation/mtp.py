"""Leaves room for drafts that the runner makes, with the model's own prediction layer."""

from baton.core.speculation import SpeculativeConfig
from baton.engine.sequence import Sequence


class MtpDrafter:
    patience = 2.0  # its misses come one by one, and say little about the next step

    def __init__(self, config: SpeculativeConfig) -> None:
        pass

    def guess(self, sequence: Sequence, count: int) -> list[None]:
        """None in the step that takes up KV from a peer or the cache.

        The runner has no hidden state to start from then. And the cache's blocks may be filled
        by that very step, which would be after the drafts had read them.
        """
        return [None] * count if sequence.continues else []

    def break_even(self, drafts: float) -> float:
        """Each draft also reads a layer and the head: about a tenth of a step's weights."""
        return 0.4 + 0.1 * drafts

"""The scheduler's half of multi-token prediction (MTP)."""

from baton.engine.sequence import Sequence


class MtpDrafter:
    """Reserves places in a step for the drafts that the runner's `MtpProposer` computes."""

    max_credit = 2.0  # its misses are independent, so one says little about the next step

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        return [0] * count

    def break_even(self, drafts_per_sequence: float) -> float:
        # Each draft also reads one layer and the LM head: about a tenth of a step's weights.
        return 0.25 + 0.1 * drafts_per_sequence

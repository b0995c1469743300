"""The scheduler's half of the methods that draft on the device, with a model or a layer."""

from baton.engine.sequence import Sequence


class DeviceDrafter:
    """Reserves places in a step for the drafts that the runner's `Proposer` computes."""

    max_credit = 2.0  # its misses are independent, so one says little about the next step

    def draft(self, sequence: Sequence, count: int, batch_size: int) -> list[int]:
        return [0] * count

    def break_even(self, drafts_per_sequence: float) -> float:
        # Each draft also takes a pass through the drafter, estimated at a tenth of a step.
        return 0.25 + 0.1 * drafts_per_sequence

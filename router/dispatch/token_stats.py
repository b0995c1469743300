"""What the metrics need from the path that every token takes."""

from collections import Counter
from typing import NamedTuple

from baton.core.kv_transfer import TransferReport
from baton.telemetry.metrics import Histogram
from router.dispatch.sequence import AttemptRecord


class TransferRoute(NamedTuple):
    prefill_node: str | None
    decode_node: str
    transport: str


class TokenStats:
    """A step's tokens come together, and most of them after the same gap, so they count as one."""

    def __init__(self) -> None:
        self.replays = 0
        self._sent_bytes: Counter[TransferRoute] = Counter()
        self.between_tokens = Histogram()
        self.now_s = 0.0  # when the tokens in hand came
        self.previous_s: list[float | None] = []  # for each, when the one before it came

    def count_hand_off(self, attempt: AttemptRecord, transfer: TransferReport) -> None:
        route = TransferRoute(attempt.prefill_node, attempt.decode_node, transfer.transport)
        self._sent_bytes[route] += transfer.sent_bytes

    def take_sent_bytes(self) -> Counter[TransferRoute]:
        """Those since the last call. Nodes come and go, so no route is kept for ever."""
        sent_bytes, self._sent_bytes = self._sent_bytes, Counter()
        return sent_bytes

    def settle(self) -> None:
        if self.previous_s:
            for previous_s, tokens in Counter(self.previous_s).items():
                if previous_s is not None:
                    self.between_tokens.observe(self.now_s - previous_s, tokens)
            self.previous_s.clear()

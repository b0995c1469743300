"""The counters that are updated as tokens and hand-off reports arrive."""

from collections import Counter
from typing import NamedTuple

from baton.core.kv_transfer import TransferReport
from baton.telemetry.metrics import Histogram
from router.dispatch.records import AttemptRecord


class TransferRoute(NamedTuple):
    """The two nodes of a hand-off, and the transport between them."""

    prefill_node: str | None
    decode_node: str
    transport: str


class TokenStats:
    """Counts inter-token latencies, replays, moves and transferred bytes for the metrics.

    A step's tokens arrive together, and most have the same gap to their previous token. So a token
    only appends a time stamp, and `flush` adds each distinct gap to the histogram once.
    """

    def __init__(self) -> None:
        self.replays = self.moves = 0
        self.between_tokens = Histogram()
        self.now_s = 0.0  # when the current batch of tokens arrived
        self.previous_s: list[float | None] = []  # for each of them: when its previous token did
        self._sent_bytes: Counter[TransferRoute] = Counter()

    def count_hand_off(self, attempt: AttemptRecord, transfer: TransferReport) -> None:
        route = TransferRoute(attempt.prefill_node, attempt.decode_node, transfer.transport)
        self._sent_bytes[route] += transfer.sent_bytes

    def take_sent_bytes(self) -> Counter[TransferRoute]:
        """Returns the bytes since the last call. Nodes come and go, so no route is kept."""
        sent_bytes, self._sent_bytes = self._sent_bytes, Counter()
        return sent_bytes

    def flush(self) -> None:
        """Adds the current batch of tokens to the histogram."""
        if self.previous_s:
            for previous_s, tokens in Counter(self.previous_s).items():
                if previous_s is not None:
                    self.between_tokens.observe(self.now_s - previous_s, tokens)
            self.previous_s.clear()

"""How fast a node has computed prompts and loaded KV, and the rule that chooses between the two."""

from dataclasses import dataclass

STORE = "store"  # the source that is the KV store. Any other source is a peer's incarnation

# A load leaves the device free for other requests, so it may be this much slower than computing.
MAX_LOAD_DELAY_S = 0.1
# The time of a load that is shorter than that may be mostly latency. So a rate from such loads says
# nothing against one that is more than this many times as large.
MAX_EXTRAPOLATION = 4


@dataclass(frozen=True, slots=True)
class LoadRate:
    """The best rate among a node's recent loads from one source."""

    source: str
    bytes_per_s: float
    largest_bytes: int  # of those loads


@dataclass(frozen=True, slots=True)
class Rates:
    """What one node has measured. A time is 0 until it has been measured."""

    token_s: float = 0.0  # to compute a prompt token, without attention
    pair_s: float = 0.0  # for a token to attend to one other
    loads: tuple[LoadRate, ...] = ()

    def compute_s(self, start: int, end: int) -> float:
        """Returns the time to compute a prompt from position `start` to `end`."""
        return (end - start) * (self.token_s + self.pair_s * (start + end + 1) / 2)

    def load_s(self, source: str, size_bytes: int) -> float:
        rate = self._rate(source)
        return size_bytes / rate.bytes_per_s if rate else 0.0

    def is_worth_loading(self, source: str, size_bytes: int, compute_s: float) -> bool:
        """Returns False only if measurements show the load to be too much slower than computing."""
        rate = self._rate(source)
        if not (rate and self.token_s):
            return True
        were_short = rate.largest_bytes / rate.bytes_per_s < MAX_LOAD_DELAY_S
        if were_short and size_bytes > MAX_EXTRAPOLATION * rate.largest_bytes:
            return True
        return size_bytes / rate.bytes_per_s <= compute_s + MAX_LOAD_DELAY_S

    def _rate(self, source: str) -> LoadRate | None:
        return next((rate for rate in self.loads if rate.source == source), None)

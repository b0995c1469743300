"""The result of one simulated request."""

from dataclasses import dataclass
from math import inf

from baton.core.errors import RequestError
from baton_cli.planner.traces import TracedRequest


@dataclass(slots=True)
class SimulatedOutcome:
    """What the client of a simulated request would see. Times are on the virtual clock."""

    request: TracedRequest
    first_token_s: float = inf
    ended_s: float = inf
    cached_tokens: int = 0
    peer_tokens: int = 0  # of the cached ones
    error: RequestError | None = None

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.request.arrival_s

    @property
    def tpot_s(self) -> float:
        return (self.ended_s - self.first_token_s) / max(self.request.output_tokens - 1, 1)

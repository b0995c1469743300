"""What every simulated cluster does: takes requests in as they arrive, and reports their ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from baton.core.errors import RequestError
from baton.core.node import NodeRole
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.traces import TracedRequest
from router.rebalance.rebalancer import RoleDecision

Shapes = NodeShape | Mapping[NodeRole, NodeShape]  # one for all nodes, or one for each role


class SimulatorBase(ABC):
    """For one run. The same arguments always give the same outcomes."""

    def __init__(self, roles: Mapping[NodeRole, int], shapes: Shapes) -> None:
        self._shapes = {r: shapes if isinstance(shapes, NodeShape) else shapes[r] for r in roles}
        self._longest = min(shape.max_model_len for shape in self._shapes.values())
        host = next(iter(self._shapes.values())).profile
        self._hop_s, self._intake_s_per_token = host.hop_s, host.intake_s_per_token
        self._clock = Clock()
        self._ended: list[Outcome] = []
        self._under_way = 0
        self.shifts: list[tuple[float, RoleDecision]] = []  # that a rebalancer ordered, and when

    def play(self, requests: Iterable[TracedRequest]) -> Iterator[Outcome]:
        """Takes requests in the order of their arrivals, without end if need be.

        Yields outcomes in the order of their ends, and simulates no further than it is asked to.
        """
        return self._play(map(Outcome, requests))

    def run(
        self, trace: Sequence[TracedRequest], ended: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """Calls `ended` once for each request, and returns their outcomes in the trace's order."""
        outcomes = [Outcome(request) for request in trace]
        for _ in self._play(sorted(outcomes, key=lambda outcome: outcome.request.arrival_s)):
            ended()
        return outcomes

    @abstractmethod
    def _take(self, outcome: Outcome) -> None:
        """Queues its request, or raises `RequestError`."""

    def _end(self, outcome: Outcome, at_s: float, error: RequestError | None = None) -> None:
        outcome.ended_s, outcome.error = at_s, error
        self._under_way -= 1
        self._ended.append(outcome)

    def _play(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        clock, ended = self._clock, self._ended
        for outcome in outcomes:
            request = outcome.request
            self._under_way += 1
            intake_s = request.prompt_tokens * self._intake_s_per_token
            clock.at(request.arrival_s + intake_s, partial(self._arrive, outcome))
            clock.run(request.arrival_s)
            yield from ended
            ended.clear()
        clock.run()
        yield from ended

    def _arrive(self, outcome: Outcome) -> None:
        tokens, most = outcome.request.prompt_tokens + outcome.request.output_tokens, self._longest
        try:
            if tokens > most:
                raise RequestError(f"the request has {tokens:,} tokens; a node holds {most:,}")
            self._take(outcome)
        except RequestError as error:
            self._end(outcome, self._clock.now_s, error.with_traceback(None))

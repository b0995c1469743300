"""The base of both simulators: it feeds in requests as they arrive, and collects outcomes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from baton.core.errors import RequestError
from baton.core.node import NodeRole
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.outcome import SimulatedOutcome
from baton_cli.planner.simulation.shapes import NodeShape
from baton_cli.planner.traces import TracedRequest
from router.rebalance.rebalancer import RoleDecision

Shapes = NodeShape | Mapping[NodeRole, NodeShape]  # one for all nodes, or one for each role


class SimulatorBase(ABC):
    """Plays one trace to a simulated cluster. Equal arguments always give equal outcomes."""

    def __init__(self, roles: Mapping[NodeRole, int], shapes: Shapes) -> None:
        self._shapes = {r: shapes if isinstance(shapes, NodeShape) else shapes[r] for r in roles}
        self._max_model_len = min(shape.max_model_len for shape in self._shapes.values())
        profile = next(iter(self._shapes.values())).profile
        self._hop_s, self._intake_s_per_token = profile.hop_s, profile.intake_s_per_token
        self._clock = Clock()
        self._finished: list[SimulatedOutcome] = []
        self._num_unfinished = 0
        self.role_changes: list[tuple[float, RoleDecision]] = []  # the role changes, by time

    def play(self, requests: Iterable[TracedRequest]) -> Iterator[SimulatedOutcome]:
        """Plays requests that are sorted by arrival, and may be endless.

        Yields outcomes as requests finish, and simulates only as far as the caller iterates.
        """
        return self._play(map(SimulatedOutcome, requests))

    def run(
        self, trace: Sequence[TracedRequest], ended: Callable[[], None] = lambda: None
    ) -> list[SimulatedOutcome]:
        """Plays a whole trace, calling `ended` per request. Returns outcomes in trace order."""
        outcomes = [SimulatedOutcome(request) for request in trace]
        for _ in self._play(sorted(outcomes, key=lambda outcome: outcome.request.arrival_s)):
            ended()
        return outcomes

    @abstractmethod
    def _enqueue(self, outcome: SimulatedOutcome) -> None:
        """Queues a request that has arrived, or raises `RequestError` to refuse it."""

    def _finish(
        self, outcome: SimulatedOutcome, at_s: float, error: RequestError | None = None
    ) -> None:
        outcome.ended_s, outcome.error = at_s, error
        self._num_unfinished -= 1
        self._finished.append(outcome)

    def _play(self, outcomes: Iterable[SimulatedOutcome]) -> Iterator[SimulatedOutcome]:
        clock, finished = self._clock, self._finished
        for outcome in outcomes:
            request = outcome.request
            self._num_unfinished += 1
            intake_s = request.prompt_tokens * self._intake_s_per_token
            clock.at(request.arrival_s + intake_s, partial(self._arrive, outcome))
            clock.run(request.arrival_s)
            yield from finished
            finished.clear()
        clock.run()
        yield from finished

    def _arrive(self, outcome: SimulatedOutcome) -> None:
        tokens = outcome.request.prompt_tokens + outcome.request.output_tokens
        limit = self._max_model_len
        try:
            if tokens > limit:
                raise RequestError(f"the request has {tokens:,} tokens; a node holds {limit:,}")
            self._enqueue(outcome)
        except RequestError as error:
            self._finish(outcome, self._clock.now_s, error.with_traceback(None))

"""Plays a trace to the real dispatcher and to simulated nodes, and notes what clients would see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from baton.core.errors import RequestError
from baton.core.messages import Message, Subscribe
from baton.core.node import NodeInfo, NodeRole
from baton.core.settings import RouterSettings
from baton.node.events import Tick
from baton.node.machine import STALL_AFTER_S
from baton_cli.bench.traces import TracedRequest
from baton_cli.simulation.clock import Clock
from baton_cli.simulation.node import NodeShape, SimulatedNode
from baton_cli.simulation.prompts import Prompts
from router.dispatcher import Dispatcher
from router.job import Job, Record

TICK_S = 1.0
_ROUTER = "router"


class DeadlockError(Exception):
    """Requests are under way, and nothing comes of them."""


@dataclass(slots=True)
class Outcome:
    """Times are on the virtual clock."""

    request: TracedRequest
    first_token_s: float = inf
    ended_s: float = inf
    cached_tokens: int = 0
    error: RequestError | None = None

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.request.arrival_s

    @property
    def tpot_s(self) -> float:
        return (self.ended_s - self.first_token_s) / max(self.request.output_tokens - 1, 1)


class SimulatedCluster:
    """For one run. The same arguments always give the same outcomes."""

    def __init__(
        self, roles: Mapping[NodeRole, int], shape: NodeShape, settings: RouterSettings
    ) -> None:
        self._shape = shape
        self._clock = Clock()
        self._prompts = Prompts()
        self._dispatcher = Dispatcher(settings)
        self._patience_s = settings.max_waiting_time + STALL_AFTER_S
        self._unfinished = self._under_way = 0
        self._progress_s = 0.0
        infos = [shape.info(role, number) for role in roles for number in range(roles[role])]
        self.nodes = {i.id: SimulatedNode(i, shape, self._clock, self._post) for i in infos}
        for node in self.nodes.values():
            self._dispatcher.node_up(node.info, node.machine.status())
            self._post(_ROUTER, node.info.id, [Subscribe()])
        self._flush()

    def run(
        self, trace: Sequence[TracedRequest], ended: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """Calls `ended` once for each request, and returns their outcomes in the trace's order."""
        outcomes = [Outcome(request) for request in trace]
        self._unfinished = len(trace)
        for request, outcome in zip(trace, outcomes, strict=True):
            intake_s = request.prompt_tokens * self._shape.profile.intake_s_per_token
            self._clock.at(request.arrival_s + intake_s, partial(self._arrive, outcome, ended))
        self._clock.after(TICK_S, self._tick)
        self._clock.run()
        return outcomes

    def _arrive(self, outcome: Outcome, ended: Callable[[], None]) -> None:
        clock, traced = self._clock, outcome.request
        self._under_way += 1

        def end(error: RequestError | None) -> None:
            outcome.ended_s, outcome.error = clock.now_s, error
            self._unfinished -= 1
            self._under_way -= 1
            ended()

        def notice() -> None:
            self._progress_s = clock.now_s
            if len(job.tokens) == 1:
                outcome.first_token_s, outcome.cached_tokens = clock.now_s, job.cached_tokens
            if job.finish_reason or job.error:
                job.notify = lambda: None  # which frees it without the garbage collector
                end(job.error)

        try:
            self._check(traced)
        except RequestError as error:
            end(error.with_traceback(None))
            return
        job = Job(self._prompts.request(traced), Record("", traced.prompt_tokens), notice)
        self._dispatcher.enqueue(job)
        self._flush()

    def _check(self, request: TracedRequest) -> None:
        tokens, most = request.prompt_tokens + request.output_tokens, self._shape.max_model_len
        if tokens > most:
            raise RequestError(f"the request has {tokens:,} tokens; a node holds {most:,}")
        self._dispatcher.check_room()

    def _tick(self) -> None:
        now_s = self._clock.now_s
        if not self._under_way:
            self._progress_s = now_s
        elif now_s - self._progress_s > self._patience_s:
            raise DeadlockError(
                f"{self._under_way:,} requests have had no token since {self._progress_s:,.1f} s"
            )
        self._dispatcher.tick(TICK_S)
        for node in self.nodes.values():
            node.turn([Tick(TICK_S)])
        if self._unfinished:
            self._clock.after(TICK_S, self._tick)

    def _post(self, sender: str, recipient: str, messages: list[Message]) -> None:
        receive = self._receive if recipient == _ROUTER else self.nodes[recipient].receive
        self._clock.after(self._shape.profile.hop_s, partial(receive, sender, messages))

    def _receive(self, node: str, messages: list[Message]) -> None:
        for message in messages:
            if not isinstance(message, NodeInfo):
                self._dispatcher.receive(node, message)
        self._flush()

    def _flush(self) -> None:
        for node, messages in self._dispatcher.flush().items():
            self._post(_ROUTER, node, messages)

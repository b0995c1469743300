"""Plays a trace to the real dispatcher and to simulated nodes, and notes what clients would see."""

from collections.abc import Mapping
from functools import partial

from baton.core.liveness import STALL_AFTER_S
from baton.core.messages import SetRole
from baton.core.node import NodeRole
from baton.core.role_change import RoleChange
from baton.core.settings import RouterSettings
from baton.node.events import Event, Tick
from baton_cli.planner.simulation.harness import ClusterHarness, Delivery, Endpoint
from baton_cli.planner.simulation.node import SimulatedNode
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.simulation.prompts import Prompts
from baton_cli.planner.simulation.stage import Shapes, SimulatorBase
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.sequence import RequestRecord, RouterSequence
from router.rebalance.rebalancer import GRACE_S, Rebalancer

TICK_S = 1.0


class DeadlockError(Exception):
    """Requests are under way, and nothing comes of them."""


class SimulatedCluster(SimulatorBase):
    def __init__(
        self, roles: Mapping[NodeRole, int], shapes: Shapes, settings: RouterSettings
    ) -> None:
        super().__init__(roles, shapes)
        self._prompts = Prompts()
        self._dispatcher = Dispatcher(settings)
        self._patience_s = settings.max_waiting_time + STALL_AFTER_S
        slo = settings.slo
        self._rebalancer = Rebalancer(slo) if slo and settings.rebalance else None
        self._grace_s = min(settings.grace_period, GRACE_S)
        self._jobs = 0
        self._progress_s = 0.0
        # If given a list, it fills it. They are true only if no node repeats its steps.
        self.gaps_s: list[float] | None = None
        nodes = [
            SimulatedNode(shape.info(role, number), shape, self._clock, self._turn)
            for role, shape in self._shapes.items()
            for number in range(roles[role])
        ]
        self._harness = ClusterHarness(self._dispatcher, nodes, self._post)
        self.nodes = self._harness.nodes
        self._clock.run()
        self._clock.now_s = 0.0  # a trace starts when the router knows every node
        self._clock.after(TICK_S, self._tick)

    def _take(self, outcome: Outcome) -> None:
        clock, traced, last_s = self._clock, outcome.request, 0.0

        def notice() -> None:
            nonlocal last_s
            if self.gaps_s is not None and len(sequence.tokens) > 1:
                self.gaps_s.append(clock.now_s - last_s)
            self._progress_s = last_s = clock.now_s
            if len(sequence.tokens) == 1:
                outcome.first_token_s, outcome.cached_tokens = clock.now_s, sequence.cached_tokens
            if sequence.finish_reason or sequence.error:
                sequence.on_update = lambda: None  # which frees it without the garbage collector
                self._jobs -= 1
                self._end(outcome, clock.now_s, sequence.error)

        self._dispatcher.check_admission()
        sequence = RouterSequence(
            self._prompts.request(traced), RequestRecord("", traced.prompt_tokens), notice
        )
        self._jobs += 1
        self._dispatcher.enqueue(sequence)
        self._harness.flush_router()

    def _tick(self) -> None:
        now_s = self._clock.now_s
        if not self._jobs:
            self._progress_s = now_s
        elif now_s - self._progress_s > self._patience_s:
            raise DeadlockError(
                f"{self._jobs:,} requests have had no token since {self._progress_s:,.1f} s"
            )
        self._dispatcher.tick(TICK_S)
        if self._rebalancer:
            self._rebalance(self._rebalancer)
        for name in self.nodes:
            self._turn(name, [Tick(TICK_S)])
        if self._under_way:
            self._clock.after(TICK_S, self._tick)

    def _rebalance(self, rebalancer: Rebalancer) -> None:
        dispatcher, now_s = self._dispatcher, self._clock.now_s
        rebalancer.observe(TICK_S, dispatcher.load_reports(), dispatcher.queued_in_all_routers)
        for shift in rebalancer.decide():
            node, number = dispatcher.nodes[shift.name], len(self.shifts)
            move = RoleChange(
                str(number), shift.name, node.info.role, shift.role, shift.reason, now_s
            )
            dispatcher.send(node, SetRole(number, move, self._grace_s))
            self.shifts.append((now_s, shift))
        self._harness.flush_router()

    def _turn(self, name: str, events: list[Event]) -> None:
        self._harness.turn(name, events)
        self.nodes[name].runner.start_next()

    def _post(self, end: Endpoint, delivery: Delivery) -> None:
        self._clock.after(self._hop_s, partial(self._deliver, end, delivery))

    def _deliver(self, end: Endpoint, delivery: Delivery) -> None:
        if not (node := self.nodes.get(end[0])):
            self._harness.receive(end, delivery)
            return
        batch = list(node.scheduler.running)
        self._harness.receive(end, delivery)
        node.runner.start_next()
        if batch != list(node.scheduler.running):
            node.runner.interrupt()

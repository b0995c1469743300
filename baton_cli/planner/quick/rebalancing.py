"""Adds role changes, decided by the real rebalancer, to the quick simulator."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.core.errors import RequestError
from baton.core.node import NodeRole
from baton.core.slo import Slo
from baton_cli.planner.quick.cluster import QuickCluster
from baton_cli.planner.quick.node import QuickNode
from baton_cli.planner.simulation.cluster import TICK_S
from baton_cli.planner.simulation.outcome import SimulatedOutcome
from baton_cli.planner.simulation.shapes import NodeShape
from baton_cli.planner.traces import TracedRequest
from router.rebalance.demand import LoadReport
from router.rebalance.rebalancer import GRACE_S, Rebalancer


@dataclass
class _NodeState:
    """A node's role, and the role change that it is draining for, if any."""

    node: QuickNode
    role: NodeRole
    coming_role: NodeRole
    grace_ends_s: float = 0.0


@dataclass(slots=True, kw_only=True)
class _Replay(SimulatedOutcome):
    """The rest of an answer that a draining node has evicted."""

    original: SimulatedOutcome


class RebalancedQuickCluster(QuickCluster):
    """A `QuickCluster` with `--rebalance`.

    The end of a drain is noticed at the next tick, so role changes take slightly too long.
    """

    def __init__(self, roles: Mapping[NodeRole, int], shape: NodeShape, slo: Slo) -> None:
        super().__init__(roles, shape)
        self._shape = shape
        self._rebalancer = Rebalancer(slo)
        self._pools = {NodeRole.PREFILL: self._prefill_nodes, NodeRole.DECODE: self._decode_nodes}
        self._states = {
            f"{role}-{number}": _NodeState(node, role, role)
            for role, pool in self._pools.items()
            for number, node in enumerate(pool)
        }
        self._clock.after(TICK_S, self._tick)

    def _tick(self) -> None:
        for state in self._states.values():
            if state.coming_role is not state.role:
                self._drain(state)
        reports = [self._load_report(name, state) for name, state in self._states.items()]
        self._rebalancer.observe(TICK_S, reports, len(self._queue) + self._num_held)
        for decision in self._rebalancer.decide():
            state = self._states[decision.name]
            state.coming_role, state.grace_ends_s = decision.role, self._clock.now_s + GRACE_S
            self._pools[state.role].remove(state.node)
            self._end_holds(state.node)
            self.role_changes.append((self._clock.now_s, decision))
        self._flush()
        if self._num_unfinished:
            self._clock.after(TICK_S, self._tick)

    def _drain(self, state: _NodeState) -> None:
        node = state.node
        if self._clock.now_s >= state.grace_ends_s:
            for outcome, left in node.evict_decodes():
                original = outcome.original if isinstance(outcome, _Replay) else outcome
                request = original.request
                known = request.prompt_tokens + request.output_tokens - left
                rest = TracedRequest(request.arrival_s, known, left, request.prefix_ids)
                self._queue.appendleft(_Replay(rest, original=original))
        if not (node.sequences or node.backlog_tokens):
            state.role = state.coming_role
            self._pools[state.role].append(node)

    def _load_report(self, name: str, state: _NodeState) -> LoadReport:
        node, shape = state.node, self._shape
        return LoadReport(
            name,
            state.role,
            state.coming_role,
            state.role is state.coming_role,
            node.working_s,
            node.steps,
            node.started,
            node.running,
            max(
                (node.kv_tokens + node.sequences * shape.state_tokens) / shape.pool_tokens,
                node.running / shape.max_num_seqs,
            ),
            node.min_step_s if node.steps else 0.0,
        )

    def _finish(
        self, outcome: SimulatedOutcome, at_s: float, error: RequestError | None = None
    ) -> None:
        super()._finish(outcome.original if isinstance(outcome, _Replay) else outcome, at_s, error)

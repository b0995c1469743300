"""The simulator for searches, with the real rebalancer moving its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.core.errors import RequestError
from baton.core.node import NodeRole
from baton.core.slo import Slo
from baton_cli.planner.simulation.cluster import TICK_S
from baton_cli.planner.simulation.node import NodeShape
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.simulation.quick import QuickCluster
from baton_cli.planner.simulation.quick_node import QuickNode
from baton_cli.planner.traces import TracedRequest
from router.rebalance.demand import LoadReport
from router.rebalance.rebalancer import GRACE_S, Rebalancer


@dataclass
class _Post:
    node: QuickNode
    role: NodeRole
    coming_role: NodeRole
    grace_ends_s: float = 0.0


@dataclass(slots=True, kw_only=True)
class _Replay(Outcome):
    """The rest of an answer that was handed back."""

    whole: Outcome


class RebalancedQuickCluster(QuickCluster):
    """A drain that is over is noticed at the next tick, so moves take a little too long."""

    def __init__(self, roles: Mapping[NodeRole, int], shape: NodeShape, slo: Slo) -> None:
        super().__init__(roles, shape)
        self._shape = shape
        self._rebalancer = Rebalancer(slo)
        self._pools = {NodeRole.PREFILL: self._prefillers, NodeRole.DECODE: self._owners}
        self._posts = {
            f"{role}-{number}": _Post(node, role, role)
            for role, pool in self._pools.items()
            for number, node in enumerate(pool)
        }
        self._clock.after(TICK_S, self._tick)

    def _tick(self) -> None:
        for post in self._posts.values():
            if post.coming_role is not post.role:
                self._drain(post)
        readings = [self._read(name, post) for name, post in self._posts.items()]
        self._rebalancer.observe(TICK_S, readings, len(self._queue) + self._set_aside)
        for shift in self._rebalancer.decide():
            post = self._posts[shift.name]
            post.coming_role, post.grace_ends_s = shift.role, self._clock.now_s + GRACE_S
            self._pools[post.role].remove(post.node)
            self._end_holds(post.node)
            self.shifts.append((self._clock.now_s, shift))
        self._flush()
        if self._under_way:
            self._clock.after(TICK_S, self._tick)

    def _drain(self, post: _Post) -> None:
        node = post.node
        if self._clock.now_s >= post.grace_ends_s:
            for outcome, left in node.hand_back():
                whole = outcome.whole if isinstance(outcome, _Replay) else outcome
                asked = whole.request
                known = asked.prompt_tokens + asked.output_tokens - left
                rest = TracedRequest(asked.arrival_s, known, left, asked.prefix_ids)
                self._queue.appendleft(_Replay(rest, whole=whole))
        if not (node.sequences or node.backlog_tokens):
            post.role = post.coming_role
            self._pools[post.role].append(node)

    def _read(self, name: str, post: _Post) -> LoadReport:
        node, shape = post.node, self._shape
        return LoadReport(
            name,
            post.role,
            post.coming_role,
            post.role is post.coming_role,
            node.step_stats.working_s,
            node.step_stats.steps,
            node.started,
            node.running,
            max(node.kv_tokens / shape.pool_tokens, node.running / shape.max_num_seqs),
            node.step_stats.single_token_step_s,
        )

    def _end(self, outcome: Outcome, at_s: float, error: RequestError | None = None) -> None:
        super()._end(outcome.whole if isinstance(outcome, _Replay) else outcome, at_s, error)

"""Works out from the nodes' reports how many nodes' worth of work each pool has.

The reports count the work of all routers, so every router comes to the same figures.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import pairwise
from math import log
from typing import NamedTuple, Self

from baton.core.node import NodeRole
from baton.core.slo import Slo
from router.placement.nodes import NodeView
from router.rebalance import peaks

LONGEST_WINDOW_S = 300.0
SLICE_S = 5.0
# Of the even load that would just meet the target for the time per token. Loads are not even.
_DECODE_EFFICIENCY = 0.97
# A target under this many times a lone step's time cannot be had by adding nodes.
_LEAST_TPOT = 1.25
_MOST_SPARE_NODES = 2.0
_BURST_SHARE = 0.5  # of the target for the first token, which a prompt may wait in a burst


class LoadReport(NamedTuple):
    """A node's report. `working_s`, `steps` and `started` count from its start."""

    name: str
    role: NodeRole
    coming_role: NodeRole  # another, while it moves
    is_ready: bool
    working_s: float
    steps: int
    started: int  # sequences
    running: int
    fill: float  # of its blocks or its rows, whichever is fuller
    single_token_step_s: float
    tokens_per_step: float = 1.0  # for each sequence; more with speculation

    @classmethod
    def of(cls, node: NodeView, coming_role: NodeRole) -> Self:
        info, status = node.info, node.status
        undrafted = max(status.computed_tokens - status.drafted_tokens, 1)
        return cls(
            info.incarnation,
            info.role,
            coming_role,
            node.is_ready,
            status.working_s,
            status.steps,
            status.started_sequences,
            status.running,
            max(status.blocks.usage, status.running / info.limits.max_num_seqs),
            status.single_token_step_s,
            1 + status.accepted_tokens / undrafted,
        )


@dataclass(frozen=True, slots=True)
class _Totals:
    """Since the first reading. Work is in seconds of a node that is as full as it may be."""

    time_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    mixed_s: float = 0.0
    prompts: int = 0  # on prefill nodes
    started: int = 0  # answers
    ended: int = 0
    queued_s: float = 0.0


class PoolLoad(NamedTuple):
    work: dict[NodeRole, float]  # in nodes
    spare_prefill: float  # nodes that must stand idle, so that prompts do not wait too long
    started: int  # answers
    ended: int
    queued: float  # requests, on average
    backlog_s: float  # the time in which as many answers start as are queued

    @property
    def answers(self) -> int:
        return max(self.started, self.ended)

    @property
    def split_work(self) -> float:
        return self.work[NodeRole.PREFILL] + self.work[NodeRole.DECODE]

    @property
    def prefill_share(self) -> float:
        return self.work[NodeRole.PREFILL] / max(self.split_work, 1e-9)

    def needs(self, role: NodeRole, scale: float = 1.0) -> float:
        """Nodes, to meet the targets under so many times this load."""
        return scale * self.work[role] + self._spare(role)

    def headroom(self, role: NodeRole, nodes: int) -> float:
        """How many times this load so many nodes could take."""
        return (nodes - self._spare(role)) / max(self.work[role], 1e-9)

    def _spare(self, role: NodeRole) -> float:
        # A pool with little work has no queue to speak of.
        return min(self.spare_prefill, self.work[role]) if role is NodeRole.PREFILL else 0.0


class DemandEstimator:
    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self._last: dict[str, LoadReport] = {}
        self._totals = deque([_Totals()])

    @property
    def known_s(self) -> float:
        return self._totals[-1].time_s - self._totals[0].time_s

    def observe(self, elapsed_s: float, nodes: Iterable[LoadReport], queued: int) -> None:
        """`queued` counts the requests in all routers."""
        before, self._last = self._last, {node.name: node for node in nodes}
        work_s, prompts, started, ended = dict.fromkeys(NodeRole, 0.0), 0, 0, 0
        for node in self._last.values():
            if not (last := before.get(node.name)):
                continue
            new = node.started - last.started
            if last.role is NodeRole.PREFILL:
                work_s[last.role] += node.working_s - last.working_s
                prompts += new
            else:
                work_s[last.role] += self._answering_s(last, node)
                started, ended = started + new, ended + new + last.running - node.running
        more = elapsed_s, *work_s.values(), prompts, started, ended, queued * elapsed_s
        totals = self._totals
        totals.append(_Totals(*(a + b for a, b in zip(astuple(totals[-1]), more, strict=True))))
        while totals[-1].time_s - totals[1].time_s >= LONGEST_WINDOW_S:
            totals.popleft()

    def over(self, window_s: float) -> PoolLoad:
        """Or over all that is known, if that is less."""
        now, old = self._totals[-1], self._totals[0]
        old = next((t for t in reversed(self._totals) if now.time_s - t.time_s >= window_s), old)
        return self._between(old, now)

    def slices(self, window_s: float) -> list[PoolLoad]:
        """The newest first."""
        cuts = [self._totals[-1]]
        for totals in reversed(self._totals):
            if cuts[0].time_s - totals.time_s > window_s:
                break
            if cuts[-1].time_s - totals.time_s >= SLICE_S:
                cuts.append(totals)
        return [self._between(old, now) for now, old in pairwise(cuts)]

    def peak(self, window_s: float) -> PoolLoad:
        """With each pool's work in its busy times. Only prompts can wait for those to pass."""
        whole = self.over(window_s)
        slices = self.slices(window_s)[::-1] or [whole]
        work = {role: peaks.peak([each.work[role] for each in slices]) for role in NodeRole}
        work[NodeRole.PREFILL] = peaks.peak_with_queue(
            [each.work[NodeRole.PREFILL] for each in slices],
            _BURST_SHARE * self._slo.ttft_s / SLICE_S,
        )
        return whole._replace(work=work)

    def _between(self, old: _Totals, now: _Totals) -> PoolLoad:
        time_s, started = max(now.time_s - old.time_s, 1e-9), now.started - old.started
        prefill_s = now.prefill_s - old.prefill_s
        return PoolLoad(
            {
                NodeRole.PREFILL: prefill_s / time_s,
                NodeRole.DECODE: (now.decode_s - old.decode_s) / time_s,
                NodeRole.MIXED: (now.mixed_s - old.mixed_s) / time_s,
            },
            self._spare_nodes(prefill_s / max(now.prompts - old.prompts, 1)),
            started,
            now.ended - old.ended,
            (now.queued_s - old.queued_s) / time_s,
            (now.queued_s - old.queued_s) / max(started, 1),
        )

    def _answering_s(self, last: LoadReport, node: LoadReport) -> float:
        """A node that decodes is always busy, so this is its throughput over the most it may have.

        A step takes a fixed time, and more in proportion to its batch. The batch may grow until
        the step meets the target, or the node is full.
        """
        working_s, steps = node.working_s - last.working_s, node.steps - last.steps
        if not (steps and working_s):
            return 0.0
        fixed_s = min(node.single_token_step_s, working_s / steps)
        target_s = max(self._slo.tpot_s * node.tokens_per_step, _LEAST_TPOT * fixed_s)
        batches_s, fill = working_s - steps * fixed_s, (last.fill + node.fill) / 2
        by_target_s = batches_s / (1 - fixed_s / target_s)
        return max(by_target_s, batches_s + fill * steps * fixed_s) / _DECODE_EFFICIENCY

    def _spare_nodes(self, prompt_s: float) -> float:
        """In a queue with n idle servers, exp(-n * t / prompt_s) of all wait longer than t."""
        slack_s = self._slo.ttft_s - prompt_s
        return min(log(10) * prompt_s / slack_s, _MOST_SPARE_NODES) if slack_s > 0 else 0.0

"""Decides which nodes should change roles. It has no clock and no I/O."""

from collections import Counter
from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from baton.core.node import NodeRole
from baton.core.slo import Slo
from router.rebalance.demand import LONGEST_WINDOW_S, SLICE_S, DemandEstimator, LoadReport, PoolLoad

PREFILL, DECODE = NodeRole.PREFILL, NodeRole.DECODE


class ChangeThreshold(NamedTuple):
    """Roles change if, over the window, another split could have taken `gain` times the load."""

    window_s: float
    gain: float
    min_sequences: int  # with fewer, the window is mostly noise


# A large gain is acted on after a short window, and a small gain after a long one.
THRESHOLDS = ChangeThreshold(3, 1.5, 60), ChangeThreshold(20, 1.25, 20)
# A new load takes about this long to show fully in the reports.
CHANGE_S = 30.0
# The gain that suffices to continue in the same direction in that time, or to tune by the peaks.
MIN_GAIN = 1.04
PEAK_WINDOW_S = 120.0  # the shortest window for peaks
_MIN_SEQUENCES = 10
_NEW_SHARE = 0.1  # a load is new if prefill's share is this far outside its earlier range
# No role changes while no request waits and both pools could take this many times their load.
AMPLE_HEADROOM = 1.5
# A change is not reversed for this long. The time doubles when roles flap under the same load.
FIRST_HOLD_S, LONGEST_HOLD_S = 120.0, 3600.0
# The grace period of a node that changes role. Moving long answers costs less than waiting.
GRACE_S = 5.0
# A prefill node becomes a decode node after requests have waited this long with no decode node.
RESCUE_AFTER_S = 10.0

_WANTED_HEADROOM = 1.1
_CATCH_UP_S = 60.0  # the time in which the wanted nodes should clear a queue
_MAX_CATCH_UP = 1.0  # the most capacity that is added for that, as a share of the load


class RoleDecision(NamedTuple):
    """The decision that one node should take another role."""

    name: str  # the node's incarnation
    role: NodeRole
    reason: str


class Rebalancer:
    """Watches the load on the prefill and decode pools, and decides which nodes should switch.

    It learns of role changes from the reports alone, so it also sees those that others ordered.
    """

    def __init__(self, slo: Slo) -> None:
        self._demand = DemandEstimator(slo)
        self._nodes: dict[str, LoadReport] = {}
        self._last_target: NodeRole | None = None
        self._since_change_s = inf
        self._since_new_load_s = 0.0  # since roles last followed a new load
        # Nodes moved to prefill (from it, if negative) for a new load that may be temporary.
        self._lent = 0
        self._hold_s = FIRST_HOLD_S
        self._stranded_s = 0.0  # how long requests have waited with no node that decodes
        self._last_prefill_stepped_in = False  # the last prefill node became a decode node

    def observe(self, elapsed_s: float, nodes: Sequence[LoadReport], queued: int) -> None:
        """Takes the nodes' reports, about once a second. `queued` counts all routers' requests."""
        self._demand.observe(elapsed_s, nodes, queued)
        self._since_change_s += elapsed_s
        self._since_new_load_s += elapsed_s
        if self._since_new_load_s > LONGEST_WINDOW_S:
            self._lent = 0
        before, self._nodes = self._nodes, {node.name: node for node in nodes}
        for node in nodes:
            last = before.get(node.name, node)
            crosses = (node.coming_role is PREFILL) != (last.role is PREFILL)
            if crosses and last.coming_role is last.role:
                self._note_change(PREFILL if node.coming_role is PREFILL else DECODE)
        roles = {node.coming_role for node in nodes}
        if PREFILL in roles:
            self._last_prefill_stepped_in = False
        elif {node.coming_role for node in before.values()} == {PREFILL}:
            self._last_prefill_stepped_in = not before.keys().isdisjoint(self._nodes)
        is_stranded = queued and roles <= {PREFILL}
        self._stranded_s = self._stranded_s + elapsed_s if is_stranded else 0.0

    def wanted(self) -> dict[NodeRole, int]:
        """Returns the number of nodes that each pool needs: at least 1 for a pool that exists."""
        load = self._demand.peak(PEAK_WINDOW_S)
        scale = _WANTED_HEADROOM + min(
            self._demand.mean(SLICE_S).backlog_s / _CATCH_UP_S, _MAX_CATCH_UP
        )
        present = {node.coming_role for node in self._nodes.values()}
        wanted = {r: max(ceil(load.needs(r, scale)), int(r in present)) for r in NodeRole}
        if not wanted[NodeRole.MIXED]:
            wanted[DECODE] = max(wanted[DECODE], 1)
        return wanted

    def decide(self) -> list[RoleDecision]:
        """Returns the role changes to make now. Mixed nodes and a pool's last node stay."""
        if self._stranded_s >= RESCUE_AFTER_S:
            return self._pick(1, DECODE, "requests are waiting, and no node decodes", kept=0)
        nodes = self._nodes.values()
        pools = Counter(n.coming_role for n in nodes if n.is_ready or n.coming_role is not n.role)
        if self._last_prefill_stepped_in and self._may_move_to(PREFILL):
            reason = "the last prefill node stepped in to decode, and another decodes again"
            return self._pick(1, PREFILL, reason, kept=1)
        if not (pools[PREFILL] and pools[DECODE]):
            return []
        split = pools[PREFILL], pools[DECODE]
        return self._follow_new_load(*split) or self._tune_by_peaks(*split)

    def _follow_new_load(self, prefill: int, decode: int) -> list[RoleDecision]:
        """Moves many nodes at once for a new load, and moves them back if that load passes."""
        advised: list[int] = []  # all windows must agree, since a long one may show a past load
        for threshold in THRESHOLDS:
            load = self._demand.mean(threshold.window_s)
            if (
                self._demand.observed_s < threshold.window_s
                or load.sequences < threshold.min_sequences
            ):
                continue
            more, gain = _advice(load, prefill, decode)
            advised.append(more)
            target = PREFILL if more > 0 else DECODE
            continues = target is self._last_target and self._since_change_s < CHANGE_S
            if (
                gain >= (MIN_GAIN if continues else threshold.gain)
                and all(advice * more > 0 for advice in advised)
                and self._may_move_to(target)
                and (limit := prefill + decode if self._is_new(load) else self._owed(target))
            ):
                reason = (
                    f"prefill had {load.prefill_share:.0%} of the work in the last "
                    f"{threshold.window_s:g} s, and {prefill} of {prefill + decode} nodes"
                )
                return self._pick(min(limit, *map(abs, advised)), target, reason, kept=1)
        return []

    def _tune_by_peaks(self, prefill: int, decode: int) -> list[RoleDecision]:
        """Moves at most one node, by the peak load of each pool."""
        if self._demand.observed_s < PEAK_WINDOW_S or self._since_change_s < CHANGE_S:
            return []
        window_s = min(max(self._since_new_load_s, PEAK_WINDOW_S), LONGEST_WINDOW_S)
        load = self._demand.peak(window_s)
        more, gain = _advice(load, prefill, decode)
        target = PREFILL if more > 0 else DECODE
        if gain < MIN_GAIN or load.sequences < _MIN_SEQUENCES or not self._may_move_to(target):
            return []
        reason = (
            f"at their peaks in the last {window_s:.0f} s, {prefill} prefill nodes had work "
            f"for {load.work[PREFILL]:.1f}, and {decode} decode nodes for {load.work[DECODE]:.1f}"
        )
        return self._pick(1, target, reason, kept=1)

    def _may_move_to(self, target: NodeRole) -> bool:
        return target is self._last_target or self._since_change_s >= self._hold_s

    def _owed(self, target: NodeRole) -> int:
        """Returns how many nodes this pool has lent to the other."""
        return max(-self._lent if target is PREFILL else self._lent, 0)

    def _is_new(self, load: PoolLoad) -> bool:
        """Whether the load is unlike recent ones. A recurring swing ends before nodes can move."""
        earlier = self._demand.slices(LONGEST_WINDOW_S)[round(CHANGE_S / SLICE_S) :]
        shares = [past.prefill_share for past in earlier if past.split_work > load.split_work / 2]
        return (
            not shares
            or not min(shares) - _NEW_SHARE < load.prefill_share < max(shares) + _NEW_SHARE
        )

    def _note_change(self, target: NodeRole) -> None:
        is_new = any(
            self._is_new(self._demand.mean(threshold.window_s)) for threshold in THRESHOLDS
        )
        if is_new or self._owed(target):
            self._lent += 1 if target is PREFILL else -1
        if is_new:
            self._since_new_load_s = 0.0
        elif self._last_target not in (None, target):
            is_flapping = self._since_change_s < 2 * self._hold_s
            self._hold_s = min(2 * self._hold_s, LONGEST_HOLD_S) if is_flapping else FIRST_HOLD_S
        self._last_target, self._since_change_s = target, 0.0

    def _pick(self, count: int, target: NodeRole, reason: str, kept: int) -> list[RoleDecision]:
        """Chooses up to `count` of the least loaded nodes, and leaves `kept` in their pool."""
        source = DECODE if target is PREFILL else PREFILL
        ready = [
            n for n in self._nodes.values() if n.is_ready and n.role is n.coming_role is source
        ]
        ready.sort(key=lambda node: (node.fill, node.name))
        return [
            RoleDecision(node.name, target, reason)
            for node in ready[: min(count, len(ready) - kept)]
        ]


def _advice(load: PoolLoad, prefill: int, decode: int) -> tuple[int, float]:
    """Returns how many more prefill nodes there should be, and the gain in capacity from that."""
    if not load.ended:
        return 0, 1.0
    # Decoding lags behind the prompts, so a load that only rises or falls looks like another mix.
    coming = load.work | {DECODE: load.work[DECODE] * load.started / load.ended}
    now, soon = (_best_split(case, prefill, decode) for case in (load, load._replace(work=coming)))
    if now[0] * soon[0] <= 0:
        return 0, 1.0
    return min(now[0], soon[0], key=abs), min(now[1], soon[1])


def _best_split(load: PoolLoad, prefill: int, decode: int) -> tuple[int, float]:
    def headroom(more: int) -> float:
        return min(load.headroom(PREFILL, prefill + more), load.headroom(DECODE, decode - more))

    if headroom(0) >= AMPLE_HEADROOM and load.queued < 1:
        return 0, 1.0
    more = max(range(1 - prefill, decode), key=headroom)
    return more, headroom(more) / max(headroom(0), 1e-9)

"""Decides which nodes should change roles. Readings in, shifts out: it has no clock and no I/O."""

from collections import Counter
from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from baton.core.node import NodeRole
from baton.core.slo import Slo
from router.rebalance.demand import LONGEST_WINDOW_S, SLICE_S, DemandEstimator, LoadReport, PoolLoad

PREFILL, DECODE = NodeRole.PREFILL, NodeRole.DECODE


class ChangeThreshold(NamedTuple):
    """Nodes move if over the window another split could have taken `gain` times as much."""

    window_s: float
    gain: float
    least_answers: int  # with fewer, the window shows chance


# The larger the gain, the sooner it is believed.
RULES = ChangeThreshold(3, 1.5, 60), ChangeThreshold(20, 1.25, 20)
# A new load shows by degrees, for about so long.
CHANGE_S = 30.0
# Enough to go further the same way in that time, and for a move by the peaks.
LEAST_GAIN = 1.04
PEAK_WINDOW_S = 120.0  # at least
_LEAST_ANSWERS = 10
_NEW_SHARE = 0.1  # how far prefill's share of the work must lie outside its earlier range
# While no request waits and both pools could take this many times their load,
# a move would gain nothing.
AMPLE_HEADROOM = 1.5
# No node moves against the last move for so long. It doubles if one soon does under the same load.
FIRST_HOLD_S, LONGEST_HOLD_S = 120.0, 3600.0
# For the answers on a node that moves. To wait for the longest costs more than to replay them.
GRACE_S = 5.0
# With requests waiting and no node that decodes.
RESCUE_AFTER_S = 10.0

_WANTED_HEADROOM = 1.1
_CATCH_UP_S = 60.0  # in which a queue should be worked off
_MOST_CATCH_UP = 1.0  # of the load, added for that


class RoleDecision(NamedTuple):
    name: str
    role: NodeRole
    reason: str


class Rebalancer:
    """It learns of moves from the readings alone, whoever ordered them."""

    def __init__(self, slo: Slo) -> None:
        self._demand = DemandEstimator(slo)
        self._nodes: dict[str, LoadReport] = {}
        self._last_gainer: NodeRole | None = None
        self._since_move_s = inf
        self._since_change_s = 0.0  # of the load, which nodes followed. What came before is past
        self._lent = 0  # to prefill, or else from it, for changes of the load that may yet pass
        self._hold_s = FIRST_HOLD_S
        self._stranded_s = 0.0
        self._last_prefill_stepped_in = False

    def observe(self, elapsed_s: float, nodes: Sequence[LoadReport], queued: int) -> None:
        """About once a second. `queued` counts the requests in all routers."""
        self._demand.observe(elapsed_s, nodes, queued)
        self._since_move_s += elapsed_s
        self._since_change_s += elapsed_s
        if self._since_change_s > LONGEST_WINDOW_S:
            self._lent = 0
        before, self._nodes = self._nodes, {node.name: node for node in nodes}
        for node in nodes:
            last = before.get(node.name, node)
            crosses = (node.coming_role is PREFILL) != (last.role is PREFILL)
            if crosses and last.coming_role is last.role:
                self._note_move(PREFILL if node.coming_role is PREFILL else DECODE)
        roles = {node.coming_role for node in nodes}
        if PREFILL in roles:
            self._last_prefill_stepped_in = False
        elif {node.coming_role for node in before.values()} == {PREFILL}:
            self._last_prefill_stepped_in = not before.keys().isdisjoint(self._nodes)
        is_stranded = queued and roles <= {PREFILL}
        self._stranded_s = self._stranded_s + elapsed_s if is_stranded else 0.0

    def wanted(self) -> dict[NodeRole, int]:
        """The nodes that each pool needs. One that has any needs at least one."""
        load = self._demand.peak(PEAK_WINDOW_S)
        scale = _WANTED_HEADROOM + min(
            self._demand.over(SLICE_S).backlog_s / _CATCH_UP_S, _MOST_CATCH_UP
        )
        present = {node.coming_role for node in self._nodes.values()}
        wanted = {r: max(ceil(load.needs(r, scale)), int(r in present)) for r in NodeRole}
        if not wanted[NodeRole.MIXED]:
            wanted[DECODE] = max(wanted[DECODE], 1)
        return wanted

    def decide(self) -> list[RoleDecision]:
        """What should move now. Mixed nodes never do, nor the last ready node of a pool."""
        if self._stranded_s >= RESCUE_AFTER_S:
            return self._pick(1, DECODE, "requests are waiting, and no node decodes", kept=0)
        nodes = self._nodes.values()
        pools = Counter(n.coming_role for n in nodes if n.is_ready or n.coming_role is not n.role)
        if self._last_prefill_stepped_in and self._may_gain(PREFILL):
            reason = "the last prefill node stepped in to decode, and another decodes again"
            return self._pick(1, PREFILL, reason, kept=1)
        if not (pools[PREFILL] and pools[DECODE]):
            return []
        split = pools[PREFILL], pools[DECODE]
        return self._follow_change(*split) or self._trim(*split)

    def _follow_change(self, prefill: int, decode: int) -> list[RoleDecision]:
        """Many nodes at once, for a load unlike any of late, and back again if it passes."""
        advised: list[int] = []  # a longer window may show a load that is past
        for rule in RULES:
            load = self._demand.over(rule.window_s)
            if self._demand.known_s < rule.window_s or load.answers < rule.least_answers:
                continue
            more, gain = _advice(load, prefill, decode)
            advised.append(more)
            gainer = PREFILL if more > 0 else DECODE
            goes_on = gainer is self._last_gainer and self._since_move_s < CHANGE_S
            if (
                gain >= (LEAST_GAIN if goes_on else rule.gain)
                and all(each * more > 0 for each in advised)
                and self._may_gain(gainer)
                and (most := prefill + decode if self._is_new(load) else self._owed(gainer))
            ):
                reason = (
                    f"prefill had {load.prefill_share:.0%} of the work in the last "
                    f"{rule.window_s:g} s, and {prefill} of {prefill + decode} nodes"
                )
                return self._pick(min(most, *map(abs, advised)), gainer, reason, kept=1)
        return []

    def _trim(self, prefill: int, decode: int) -> list[RoleDecision]:
        """One node at a time, by each pool's peaks."""
        if self._demand.known_s < PEAK_WINDOW_S or self._since_move_s < CHANGE_S:
            return []
        window_s = min(max(self._since_change_s, PEAK_WINDOW_S), LONGEST_WINDOW_S)
        load = self._demand.peak(window_s)
        more, gain = _advice(load, prefill, decode)
        gainer = PREFILL if more > 0 else DECODE
        if gain < LEAST_GAIN or load.answers < _LEAST_ANSWERS or not self._may_gain(gainer):
            return []
        reason = (
            f"at their peaks in the last {window_s:.0f} s, {prefill} prefill nodes had work "
            f"for {load.work[PREFILL]:.1f}, and {decode} decode nodes for {load.work[DECODE]:.1f}"
        )
        return self._pick(1, gainer, reason, kept=1)

    def _may_gain(self, gainer: NodeRole) -> bool:
        return gainer is self._last_gainer or self._since_move_s >= self._hold_s

    def _owed(self, gainer: NodeRole) -> int:
        return max(-self._lent if gainer is PREFILL else self._lent, 0)

    def _is_new(self, load: PoolLoad) -> bool:
        """A swing that has come and gone before would be over by the time that nodes had moved."""
        earlier = self._demand.slices(LONGEST_WINDOW_S)[round(CHANGE_S / SLICE_S) :]
        shares = [each.prefill_share for each in earlier if each.split_work > load.split_work / 2]
        return (
            not shares
            or not min(shares) - _NEW_SHARE < load.prefill_share < max(shares) + _NEW_SHARE
        )

    def _note_move(self, gainer: NodeRole) -> None:
        is_new = any(self._is_new(self._demand.over(rule.window_s)) for rule in RULES)
        if is_new or self._owed(gainer):
            self._lent += 1 if gainer is PREFILL else -1
        if is_new:
            self._since_change_s = 0.0
        elif self._last_gainer not in (None, gainer):
            is_hasty = self._since_move_s < 2 * self._hold_s
            self._hold_s = min(2 * self._hold_s, LONGEST_HOLD_S) if is_hasty else FIRST_HOLD_S
        self._last_gainer, self._since_move_s = gainer, 0.0

    def _pick(self, count: int, gainer: NodeRole, reason: str, kept: int) -> list[RoleDecision]:
        """Those with the least in hand."""
        loser = DECODE if gainer is PREFILL else PREFILL
        able = [n for n in self._nodes.values() if n.is_ready and n.role is n.coming_role is loser]
        able.sort(key=lambda node: (node.fill, node.name))
        return [
            RoleDecision(node.name, gainer, reason) for node in able[: min(count, len(able) - kept)]
        ]


def _advice(load: PoolLoad, prefill: int, decode: int) -> tuple[int, float]:
    """How many more prefill nodes there should be, and how many times the load that could take."""
    if not load.ended:
        return 0, 1.0
    # Decoding lags behind the prompts, so a load that only rises or falls looks like another mix.
    coming = load.work | {DECODE: load.work[DECODE] * load.started / load.ended}
    now, soon = (_best_split(each, prefill, decode) for each in (load, load._replace(work=coming)))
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

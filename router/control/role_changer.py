"""Has nodes change roles: for an operator, for the rebalancer, and after a restart."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import NoReturn

from baton.core.errors import RequestError
from baton.core.messages import CommandType, SetRole
from baton.core.node import NodeRole, NodeState
from baton.core.role_change import RoleChange, RoleChangeState
from baton.core.settings import RouterSettings
from baton.registry.base import LockName, Registry
from router.cluster.connection import ClusterConnection
from router.placement.nodes import NodeView
from router.rebalance.rebalancer import GRACE_S, Rebalancer

log = logging.getLogger(__name__)

TICK_S = 1.0
_ANSWER_S = 10.0
_OVERTIME_S = 30.0  # past the grace period, for the steps in flight
_OUT_OF_SERVICE = NodeState.DRAINING, NodeState.STALLED


class RoleChanger:
    def __init__(
        self, cluster: ClusterConnection, registry: Registry, settings: RouterSettings
    ) -> None:
        self._cluster = cluster
        self._registry = registry
        self._settings = settings
        self._rebalancer = Rebalancer(slo) if (slo := settings.slo) else None
        self._turn = asyncio.Lock()
        self._leads = False

    def wanted(self) -> dict[NodeRole, int] | None:
        return self._rebalancer.wanted() if self._rebalancer else None

    async def move(self, node: NodeView, role: NodeRole, grace_s: float) -> None:
        """Returns when the node has that role."""
        async with self._exclusively():
            move = await self._order(node, role, "an operator asked for it", grace_s)
        if not move:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s + _OVERTIME_S):
                while self._cluster.role_changes.latest(move).state is RoleChangeState.DRAINING:
                    await self._cluster.next_move_news()
        if (state := self._cluster.role_changes.latest(move).state) is RoleChangeState.DRAINING:
            reason = f"{move.node_id} is still draining; GET /cluster shows how its move ends"
            raise RequestError(reason, status=HTTPStatus.GATEWAY_TIMEOUT)
        if state is RoleChangeState.FAILED:
            reason = f"{move.node_id} was lost, undrained or told to leave before it had moved"
            raise RequestError(reason, status=HTTPStatus.CONFLICT)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            if self._settings.rebalance:
                tasks.create_task(self._stand_for_election())
            last_s, complaint = time.monotonic(), ""
            while True:
                await asyncio.sleep(TICK_S)
                elapsed_s, last_s = time.monotonic() - last_s, time.monotonic()
                try:
                    await self._rebalance(elapsed_s)
                    await self._restore_roles()
                except RequestError as error:
                    if complaint != (complaint := str(error)):  # it tries again every second
                        log.warning("a node could not be moved: %s", error)

    async def _stand_for_election(self) -> None:
        async for leads in self._registry.watch_leadership():
            self._leads = leads
            log.info("this router %s which nodes move", "decides" if leads else "does not decide")

    async def _restore_roles(self) -> None:
        """Or else a restart could empty the decode pool."""
        moves = self._cluster.role_changes
        for node in list(self._cluster.nodes):
            if role := moves.lost_role(node.info):
                async with self._exclusively():
                    if moves.lost_role(node.info):  # another router may have been first
                        moves.forget_role(node.info)
                        await self._order(node, role, "it had this role before it restarted", 0.0)

    async def _rebalance(self, elapsed_s: float) -> None:
        """Every router watches, so that any can take over."""
        cluster, rebalancer = self._cluster, self._rebalancer
        if not (rebalancer and cluster.started.is_set() and cluster.desired_state.is_open):
            return
        rebalancer.observe(elapsed_s, cluster.load_reports(), cluster.queued_in_all_routers)
        if self._leads and (shifts := rebalancer.decide()):
            nodes = {node.info.incarnation: node for node in cluster.nodes}
            grace_s = min(self._settings.grace_period, GRACE_S)
            async with self._exclusively():
                for name, role, reason in shifts:
                    await self._order(nodes[name], role, reason, grace_s)

    @asynccontextmanager
    async def _exclusively(self) -> AsyncIterator[None]:
        """Two routers that each moved one of the last two decode nodes would leave none."""
        async with self._turn, self._registry.lock(LockName.ROLES):
            await self._cluster.try_command(
                self._cluster.nodes, CommandType.PING
            )  # for the latest news
            yield

    async def _order(
        self, node: NodeView, role: NodeRole, reason: str, grace_s: float
    ) -> RoleChange | None:
        """Returns the move under way once the node has heard, or None if it has that role."""
        cluster, info = self._cluster, node.info
        if cluster.role_changes.coming_role(info) is role:
            return cluster.role_changes.under_way.get(info.incarnation)
        if objection := self._objection(node, role):
            raise RequestError(f"{info.id} {objection}", status=HTTPStatus.CONFLICT)
        move = RoleChange(secrets.token_hex(8), info.id, info.role, role, reason, time.time())
        answers = await cluster.ask([node], lambda n, _: SetRole(n, move, grace_s), _ANSWER_S)
        if error := answers[node].error:
            raise RequestError(f"{info.id} cannot move: {error}", status=HTTPStatus.CONFLICT)
        log.info("%s moves from %s to %s: %s", info.id, info.role, role, reason)
        return move

    def _objection(self, node: NodeView, role: NodeRole) -> str | None:
        if node.status.state is NodeState.STALLED:
            return "is stalled, so it cannot drain"
        others = [n for n in self._cluster.usable_nodes() if n is not node and n.decodes]
        if role is NodeRole.PREFILL and all(n.status.state in _OUT_OF_SERVICE for n in others):
            return "is the last node that decodes; first give another the role decode or mixed"
        return None

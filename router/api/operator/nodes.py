"""The routes that take a node out of service, put it back, and give it another role."""

import math
from contextlib import suppress
from http import HTTPStatus

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field

from baton.core.errors import RequestError
from baton.core.messages import CommandType
from baton.core.node import NodeRole
from router.api.body import Body
from router.api.json_encoding import Json
from router.api.openapi import takes
from router.api.operator.audit import audited
from router.api.request_parser import body_or_query
from router.cluster.connection import ClusterConnection
from router.control.role_changer import RoleChanger
from router.placement.nodes import NodeView


class RoleBody(Body):
    model_config = ConfigDict(extra="forbid")

    role: NodeRole
    grace_s: float | None = Field(None, ge=0)


def routes(cluster: ClusterConnection, mover: RoleChanger, usual_grace_s: float) -> APIRouter:
    api = APIRouter(prefix="/cluster/nodes/{node_id:path}")

    def find(node_id: str) -> list[NodeView]:
        nodes = [node for node in cluster.nodes if node.info.id == node_id]
        if not nodes:
            raise RequestError(f"no node has the id {node_id!r}", status=HTTPStatus.NOT_FOUND)
        return nodes

    async def tell(node_id: str, command_type: CommandType, grace_s: float = 0.0) -> Json:
        await cluster.command(nodes := find(node_id), command_type, grace_s)
        return {"id": node_id, "state": nodes[0].status.state}

    @api.post("/drain")
    async def drain(node_id: str, http: Request, grace_s: str | None = None) -> Json:
        seconds = _seconds(grace_s) if grace_s else usual_grace_s
        with audited(http, "a drain", node=node_id, grace_s=seconds):
            return await tell(node_id, CommandType.DRAIN, seconds)

    @api.post("/undrain")
    async def undrain(node_id: str, http: Request) -> Json:
        with audited(http, "an undrain", node=node_id):
            return await tell(node_id, CommandType.UNDRAIN)

    @api.post("/role", openapi_extra=takes(RoleBody))
    async def change_role(node_id: str, http: Request) -> Json:
        body = await body_or_query(http, RoleBody)
        grace_s = usual_grace_s if body.grace_s is None else body.grace_s
        with audited(http, "a role change", node=node_id, role=body.role.value):
            *_, node = find(node_id)  # one that has restarted may be here twice for a while
            await mover.move(node, body.role, grace_s)
        return {"id": node_id, "role": node.info.role, "state": node.status.state}

    return api


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise RequestError(f"grace_s is {text!r}; it must be 0 or more seconds", param="grace_s")

"""The routes that command nodes: drain, undrain, change role, and reset the prefix cache."""

from http import HTTPStatus

from fastapi import APIRouter, Request

from baton.core.errors import RequestError
from baton.core.messages import CommandType
from router.api.json_encoding import Json
from router.api.openapi import describe_body
from router.api.operator.audit import audited
from router.api.operator.schemas import RoleBody, parse_seconds
from router.api.request_parser import RequestParser
from router.cluster.connection import ClusterConnection
from router.control.role_changer import RoleChanger
from router.placement.nodes import NodeView

_NODE = "/cluster/nodes/{node_id:path}"


def routes(
    cluster: ClusterConnection,
    role_changer: RoleChanger,
    parser: RequestParser,
    default_grace_s: float,
) -> APIRouter:
    api = APIRouter()

    def find(node_id: str) -> list[NodeView]:
        """Returns the nodes with this id. A restarted node may be listed twice for a while."""
        nodes = [node for node in cluster.nodes if node.info.id == node_id]
        if not nodes:
            raise RequestError(f"no node has the id {node_id!r}", status=HTTPStatus.NOT_FOUND)
        return nodes

    async def command(node_id: str, command_type: CommandType, grace_s: float = 0.0) -> Json:
        await cluster.command(nodes := find(node_id), command_type, grace_s)
        return {"id": node_id, "state": nodes[0].status.state}

    @api.post(f"{_NODE}/drain")
    async def drain(node_id: str, http: Request, grace_s: str | None = None) -> Json:
        seconds = parse_seconds("grace_s", grace_s) if grace_s else default_grace_s
        with audited(http, "a drain", node=node_id, grace_s=seconds):
            return await command(node_id, CommandType.DRAIN, seconds)

    @api.post(f"{_NODE}/undrain")
    async def undrain(node_id: str, http: Request) -> Json:
        with audited(http, "an undrain", node=node_id):
            return await command(node_id, CommandType.UNDRAIN)

    @api.post(f"{_NODE}/role", openapi_extra=describe_body(RoleBody))
    async def change_role(node_id: str, http: Request) -> Json:
        body = await parser.parse_body_or_query(http, RoleBody)
        grace_s = default_grace_s if body.grace_s is None else body.grace_s
        with audited(http, "a role change", node=node_id, role=body.role.value):
            *_, node = find(node_id)
            await role_changer.change_role(node, body.role, grace_s)
        return {"id": node_id, "role": node.info.role, "state": node.status.state}

    @api.post("/reset_prefix_cache")
    async def reset_prefix_cache(http: Request) -> Json:
        with audited(http, "a reset of the prefix cache"):
            await cluster.command(cluster.nodes, CommandType.RESET_CACHE)
        return {"success": True}

    return api

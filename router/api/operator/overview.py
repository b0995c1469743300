"""The routes that show operators the cluster and its requests."""

from dataclasses import asdict
from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from baton.core.desired_state import NO_WEIGHTS_ID
from baton.core.errors import RequestError
from baton.core.messages import CommandType
from baton.core.role_change import RoleChange
from router.api.json_encoding import Json, encode
from router.api.operator import records
from router.api.operator.audit import audited
from router.api.sending import json_response
from router.cluster.connection import ClusterConnection
from router.cluster.peer_routers import PeerRouters
from router.control.role_changer import RoleChanger
from router.placement.nodes import NodeView
from router.requests.manager import RECENT_RECORDS, RequestManager


def routes(
    model_name: str,
    cluster: ClusterConnection,
    generator: RequestManager,
    siblings: PeerRouters,
    mover: RoleChanger,
) -> APIRouter:
    api = APIRouter()

    def describe(request_id: str) -> str | None:
        record = generator.record(request_id)
        return encode(records.whole(record)).decode() if record else None

    siblings.answer_with(describe)

    @api.get("/cluster")
    async def show_cluster() -> Json:
        return {
            "model": model_name,
            "weight_version": cluster.desired_state.weights.version,
            "checkpoint": cluster.checkpoint_id,
            "state": cluster.state,
            "queued": cluster.queued,
            "queued_tokens": cluster.queued_tokens,
            "nodes": [_node(node) for node in sorted(cluster.nodes, key=lambda n: n.info.id)],
            "moves": [_move(move) for move in cluster.role_changes.recent()],
            "wanted_nodes": mover.wanted(),
        }

    @api.get("/requests/{request_id:path}")
    async def show_request(request_id: str) -> Response:
        record = describe(request_id) or await siblings.look_up(request_id)
        if record is None:
            raise RequestError(
                f"no live request, nor any of a router's last {RECENT_RECORDS:,}, has that id",
                status=HTTPStatus.NOT_FOUND,
            )
        return json_response(record.encode())

    @api.post("/reset_prefix_cache")
    async def reset_prefix_cache(http: Request) -> Json:
        with audited(http, "a reset of the prefix cache"):
            await cluster.command(cluster.nodes, CommandType.RESET_CACHE)
        return {"success": True}

    return api


def _node(node: NodeView) -> Json:
    info, status = node.info, node.status
    has_no_weights = info.fingerprint.weights == NO_WEIGHTS_ID
    return {
        "id": info.id,
        "incarnation": info.incarnation,
        "role": info.role,
        "state": node.state,
        "checkpoint": None if has_no_weights else info.fingerprint.checkpoint,
        "mismatch": node.mismatch,
        "host": info.host,
        "address": info.address,
        "pids": [info.front_pid, *(rank.pid for rank in info.ranks)],
        "running": status.running,
        "waiting": status.waiting,
        "backlog_tokens": status.backlog_tokens,
        "blocks": asdict(status.blocks),
        "host_blocks": asdict(status.host_blocks),
        "hit_tokens": status.hit_tokens,
        "host_hit_tokens": status.host_hit_tokens,
        "computed_tokens": status.computed_tokens,
        "preemptions": status.preemptions,
        "busy_s": status.busy_s,
        "idle_s": status.idle_s,
    }


def _move(move: RoleChange) -> Json:
    return {
        "node": move.node_id,
        "from": move.source,
        "to": move.target,
        "reason": move.reason,
        "at": move.ordered_unix_s,
        "state": move.state,
    }

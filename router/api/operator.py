"""The routes that show operators the cluster and its requests."""

from dataclasses import asdict
from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from baton.core.errors import RequestError
from baton.core.messages import Verb
from baton.core.move import Move
from baton.core.regime import NO_WEIGHTS
from router.api import records
from router.api.audit import audited
from router.api.replies.encoding import Json, encode
from router.api.responses import json_response
from router.cluster import Cluster
from router.generation import RECENT_RECORDS, Generator
from router.placement.nodes import NodeView
from router.roles.mover import Mover
from router.siblings import Siblings


def routes(
    model_name: str, cluster: Cluster, generator: Generator, siblings: Siblings, mover: Mover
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
            "weight_version": cluster.regime.weights.version,
            "checkpoint": cluster.checkpoint_id,
            "state": cluster.state,
            "queued": cluster.queued,
            "queued_tokens": cluster.queued_tokens,
            "nodes": [_node(node) for node in sorted(cluster.nodes, key=lambda n: n.info.id)],
            "moves": [_move(move) for move in cluster.moves.recent()],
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
            await cluster.command(cluster.nodes, Verb.RESET_CACHE)
        return {"success": True}

    return api


def _node(node: NodeView) -> Json:
    info, status = node.info, node.status
    has_no_weights = info.fingerprint.weights == NO_WEIGHTS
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


def _move(move: Move) -> Json:
    return {
        "node": move.node_id,
        "from": move.source,
        "to": move.target,
        "reason": move.reason,
        "at": move.ordered_unix_s,
        "state": move.state,
    }

"""The routes that show operators the cluster and its requests."""

from dataclasses import asdict
from http import HTTPStatus

from fastapi import APIRouter

from baton.core.errors import RequestError
from router.api.replies.encoding import Json
from router.cluster import Cluster
from router.generation import RECENT_RECORDS, Generator
from router.job import AttemptRecord
from router.placement import NodeView

LOADED_WEIGHTS = "0"  # the version of the weights that a node starts with


def routes(model_name: str, cluster: Cluster, generator: Generator) -> APIRouter:
    api = APIRouter()

    @api.get("/cluster")
    async def show_cluster() -> Json:
        return {
            "model": model_name,
            "weight_version": LOADED_WEIGHTS,
            "state": cluster.state,
            "queued": cluster.queued,
            "nodes": [_node(node) for node in sorted(cluster.nodes, key=lambda n: n.info.id)],
        }

    @api.get("/requests/{request_id:path}")
    async def show_request(request_id: str) -> Json:
        record = generator.record(request_id)
        if record is None:
            raise RequestError(
                f"no live request, nor any of the last {RECENT_RECORDS:,}, has that id",
                status=HTTPStatus.NOT_FOUND,
            )
        return {
            "id": record.id,
            "state": record.state,
            "prompt_tokens": record.prompt_tokens,
            "attempts": [_attempt(attempt) for attempt in record.attempts],
        }

    return api


def _node(node: NodeView) -> Json:
    info, status = node.info, node.status
    return {
        "id": info.id,
        "incarnation": info.incarnation,
        "role": info.role,
        "state": status.state,
        "host": info.host,
        "address": info.address,
        "pids": [info.front_pid, *(rank.pid for rank in info.ranks)],
        "running": status.running,
        "waiting": status.waiting,
        "blocks": asdict(status.blocks),
        "host_blocks": asdict(status.host_blocks),
        "hit_tokens": status.hit_tokens,
        "host_hit_tokens": status.host_hit_tokens,
        "computed_tokens": status.computed_tokens,
        "preemptions": status.preemptions,
        "busy_s": status.busy_s,
        "idle_s": status.idle_s,
    }


def _attempt(attempt: AttemptRecord) -> Json:
    fields = asdict(attempt)
    nothing_sent: Json = {"transport": None, "sent_tokens": 0, "sent_bytes": 0, "layers": []}
    transfer = fields.pop("transfer") or nothing_sent
    return {**fields, **transfer}

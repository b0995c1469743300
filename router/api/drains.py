"""The routes that take a node out of service, and put it back."""

import math
from contextlib import suppress
from http import HTTPStatus

from fastapi import APIRouter

from baton.core.errors import RequestError
from baton.core.messages import Verb
from router.api.replies.encoding import Json
from router.cluster import Cluster


def routes(cluster: Cluster, usual_grace_s: float) -> APIRouter:
    api = APIRouter(prefix="/cluster/nodes/{node_id:path}")

    async def tell(node_id: str, verb: Verb, grace_s: float = 0.0) -> Json:
        nodes = [node for node in cluster.nodes if node.info.id == node_id]
        if not nodes:
            raise RequestError(f"no node has the id {node_id!r}", status=HTTPStatus.NOT_FOUND)
        await cluster.command(nodes, verb, grace_s)
        return {"id": node_id, "state": nodes[0].status.state}

    @api.post("/drain")
    async def drain(node_id: str, grace_s: str | None = None) -> Json:
        return await tell(node_id, Verb.DRAIN, _seconds(grace_s) if grace_s else usual_grace_s)

    @api.post("/undrain")
    async def undrain(node_id: str) -> Json:
        return await tell(node_id, Verb.UNDRAIN)

    return api


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise RequestError(f"grace_s is {text!r}; it must be 0 or more seconds", param="grace_s")

"""`baton node`: one node of a cluster across hosts. This process is its front."""

import asyncio
import secrets
import shutil
from dataclasses import replace
from functools import partial
from threading import Thread

from starlette.types import ASGIApp

from baton.core.settings import NodeSettings
from baton.node import probes
from baton.node.metrics import NodeMetrics
from baton.node.vitals import Vitals
from baton.registry.base import Members
from baton.registry.in_redis import RedisRegistry
from baton_cli import launcher, signals, telemetry
from baton_cli.children.http_server import serve_http
from baton_cli.children.specs import NodeNews
from baton_cli.front_process import FrontProcess
from baton_cli.joining import Membership
from baton_cli.layout import lay_out_one
from baton_cli.local_node import private_folder


def run(order: launcher.Order, settings: NodeSettings, membership: Membership) -> None:
    role, vitals = settings.splitwise_role, Vitals()
    node_id = settings.node_id or f"{role}-{secrets.token_hex(3)}"
    telemetry.start_log(node_id)
    with signals.interruptible():
        if settings.metrics_port is not None:
            metrics = NodeMetrics(node_id, role, order.model, telemetry.adopted().metrics_style)
            _serve_probes(probes.create_app(vitals, metrics), settings.host, settings.metrics_port)
        plan = launcher.prepare(order, partial(lay_out_one, node_id, role))
        asyncio.run(_serve(replace(plan, credentials=membership.credentials), membership, vitals))


def _serve_probes(app: ASGIApp, host: str, port: int) -> None:
    """From a thread, so that they answer during the download too."""
    listener = launcher.listen(host, port, "--metrics-port")
    print(f"Metrics and probes are at {launcher.url_of(listener)}", flush=True)
    serving = serve_http(app, listener.detach())
    Thread(target=asyncio.run, args=(serving,), daemon=True).start()


async def _serve(plan: launcher.Plan, membership: Membership, vitals: Vitals) -> None:
    [slot], addresses = plan.slots, asyncio.Queue[str]()

    def hear(news: NodeNews) -> None:
        if news.address:
            addresses.put_nowait(news.address)

    async def hold_lease() -> None:
        address = await addresses.get()  # every incarnation has the same
        print(f"{slot.id} is ready at {address} ({launcher.describe(plan)})", flush=True)
        await registry.hold(Members.NODES, address)

    async with RedisRegistry.connect(membership.redis_url, membership.cluster_name) as registry:
        node = replace(plan.node(slot, private_folder()), endpoint=membership.endpoint)
        front = FrontProcess(node, vitals, launcher.environment(slot, plan.survey))
        signals.handle(front.drain)
        lease = asyncio.create_task(hold_lease())
        try:
            await front.run(hear)
        finally:
            shutil.rmtree(node.folder, ignore_errors=True)
            lease.cancel()
            await asyncio.wait([lease])

"""`baton node`: this host's nodes of a cluster across hosts. This process is their front."""

import asyncio
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from threading import Thread

import uvloop

from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.core.settings import NodeSettings
from baton.node import probes
from baton.node.metrics import NodeMetrics
from baton.node.vitals import Vitals
from baton.registry.base import Members
from baton_cli import launcher, ranks, signals, telemetry
from baton_cli.children.http_server import serve_http
from baton_cli.children.specs import NodeNews, NodeSpec
from baton_cli.front_process import FrontProcess
from baton_cli.joining import Membership
from baton_cli.layout import Tenant, lay_out_these
from baton_cli.local_node import private_folder
from baton_cli.spanning import Outpost, meeting_of

_LAST_PORT = 65535
_MAX_PROBE_CONNECTIONS = 128  # the other descriptors are for peers and ranks


def run(order: launcher.Order, settings: NodeSettings, membership: Membership) -> None:
    role, size = settings.splitwise_role, order.engine.tensor_parallel_size
    meeting = meeting_of(settings, size)
    name, count = settings.node_id or f"{role}-{secrets.token_hex(3)}", settings.data_parallel_size
    ids = [f"{name}-{index}" for index in range(count)] if count > 1 else [name]
    ports = _ports("--port", settings.port, count)
    vitals = [Vitals() for _ in ids]
    telemetry.start_log(name)
    with signals.interruptible():
        if settings.metrics_port is not None:
            probe_ports = _ports("--metrics-port", settings.metrics_port, count)
            for node_id, own, port in zip(ids, vitals, probe_ports, strict=True):
                metrics = NodeMetrics(node_id, role, order.model, telemetry.adopted().metrics_style)
                _serve_probes(own, metrics, settings.host, port)
        tenants = [Tenant(node_id, role, size // settings.nnodes, size) for node_id in ids]
        plan = launcher.prepare(order, partial(lay_out_these, tenants))
        plan = replace(plan, credentials=membership.credentials)
        endpoints = [replace(membership.endpoint, port=port) for port in ports]
        with _specs(plan, endpoints, meeting) as nodes:
            if settings.node_rank:
                asyncio.run(_follow(nodes[0], settings.node_rank, vitals[0]))
            else:
                fronts = list(map(FrontProcess, nodes, vitals))
                asyncio.run(_serve(plan, fronts, membership))


def _ports(flag: str, first: int, count: int) -> list[int]:
    if first + count - 1 > _LAST_PORT:
        raise BatonError(f"{flag} {first} leaves no room for the ports of {count} nodes")
    return [first and first + index for index in range(count)]


def _serve_probes(vitals: Vitals, metrics: NodeMetrics, host: str, port: int) -> None:
    """From a thread, so that they answer during the download too."""
    listener = launcher.listen(host, port, "--metrics-port")
    print(f"Metrics and probes are at {launcher.url_of(listener)}", flush=True)
    serving = serve_http(
        probes.create_app(vitals, metrics), listener.detach(), _MAX_PROBE_CONNECTIONS
    )
    Thread(target=uvloop.run, args=(serving,), daemon=True).start()


@contextmanager
def _specs(
    plan: launcher.Plan, endpoints: list[Endpoint], meeting: Endpoint | None
) -> Iterator[list[NodeSpec]]:
    with ExitStack() as folders:
        nodes = []
        for slot, endpoint in zip(plan.slots, endpoints, strict=True):
            folders.callback(shutil.rmtree, folder := private_folder(), ignore_errors=True)
            nodes.append(replace(plan.node(slot, folder), endpoint=endpoint, meeting=meeting))
        yield nodes


async def _follow(node: NodeSpec, host_rank: int, vitals: Vitals) -> None:
    outpost = Outpost(node, host_rank, vitals)
    signals.handle(outpost.drain)
    await outpost.run()


async def _serve(plan: launcher.Plan, fronts: list[FrontProcess], membership: Membership) -> None:
    """A node that fails takes the others with it, so that whatever runs us starts them again."""

    def drain() -> bool:
        draining = [front.drain() for front in fronts]
        return any(draining)

    async def serve_one(node_id: str, front: FrontProcess) -> None:
        addresses = asyncio.Queue[str]()

        def hear(news: NodeNews) -> None:
            if news.address:
                addresses.put_nowait(news.address)

        async def hold_lease() -> None:
            address = await addresses.get()  # every incarnation has the same
            print(f"{node_id} is ready at {address} ({launcher.describe(plan)})", flush=True)
            await registry.hold(Members.NODES, address)

        lease = asyncio.create_task(hold_lease())
        try:
            await front.run(hear)
        finally:
            lease.cancel()
            await asyncio.wait([lease])

    async with membership.registry() as registry:
        signals.handle(drain)
        await ranks.until_all(*map(serve_one, (slot.id for slot in plan.slots), fronts))

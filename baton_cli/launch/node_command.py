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
from baton.core.settings import ClusterSettings, NodeSettings
from baton.node import probes
from baton.node.health import HealthState
from baton.node.metrics import NodeMetrics
from baton.node.process import NodeProcess
from baton.node.spec import NodeSpec
from baton.registry.base import MemberKind
from baton_cli.launch import launcher, ranks, signals
from baton_cli.launch.device_assignment import NodeRequest, assign_nodes
from baton_cli.launch.membership import Membership
from baton_cli.launch.multi_host import HeadlessNode, meeting_of
from baton_cli.launch.specs import NodeEvent
from baton_cli.launch.supervised_node import private_folder
from router.http.server import serve_http

_LAST_PORT = 65535
_MAX_PROBE_CONNECTIONS = 128  # the other descriptors are for peers and ranks


def run(order: launcher.ServeConfig, cluster: ClusterSettings, settings: NodeSettings) -> None:
    role, size = settings.splitwise_role, order.engine.tensor_parallel_size
    name, count = settings.node_id or f"{role}-{secrets.token_hex(3)}", settings.data_parallel_size
    launcher.start_telemetry(name, order.telemetry)
    membership = Membership.of(cluster, order.tls, settings.host, settings.port)
    meeting = meeting_of(settings, size)
    ids = [f"{name}-{index}" for index in range(count)] if count > 1 else [name]
    ports = _ports("--port", settings.port, count)
    health = [HealthState() for _ in ids]
    with signals.interruptible():
        if settings.metrics_port is not None:
            probe_ports = _ports("--metrics-port", settings.metrics_port, count)
            for node_id, own, port in zip(ids, health, probe_ports, strict=True):
                metrics = NodeMetrics(node_id, role, order.model, order.telemetry.metrics_style)
                _serve_probes(own, metrics, settings.host, port)
        tenants = [NodeRequest(node_id, role, size // settings.nnodes, size) for node_id in ids]
        plan = launcher.prepare(order, partial(assign_nodes, tenants))
        plan = replace(plan, credentials=membership.credentials)
        endpoints = [replace(membership.endpoint, port=port) for port in ports]
        with _specs(plan, endpoints, meeting) as nodes:
            if settings.node_rank:
                asyncio.run(_follow(nodes[0], settings.node_rank, health[0]))
            else:
                fronts = list(map(NodeProcess, nodes, health))
                asyncio.run(_serve(plan, fronts, membership))


def _ports(flag: str, first: int, count: int) -> list[int]:
    if first + count - 1 > _LAST_PORT:
        raise BatonError(f"{flag} {first} leaves no room for the ports of {count} nodes")
    return [first and first + index for index in range(count)]


def _serve_probes(health: HealthState, metrics: NodeMetrics, host: str, port: int) -> None:
    """From a thread, so that they answer during the download too."""
    listener = launcher.listen(host, port, "--metrics-port")
    print(f"Metrics and probes are at {launcher.url_of(listener)}", flush=True)
    serving = serve_http(
        probes.create_app(health, metrics), listener.detach(), _MAX_PROBE_CONNECTIONS
    )
    Thread(target=uvloop.run, args=(serving,), daemon=True).start()


@contextmanager
def _specs(
    plan: launcher.LaunchPlan, endpoints: list[Endpoint], meeting: Endpoint | None
) -> Iterator[list[NodeSpec]]:
    with ExitStack() as folders:
        nodes = []
        for slot, endpoint in zip(plan.assignments, endpoints, strict=True):
            folders.callback(shutil.rmtree, folder := private_folder(), ignore_errors=True)
            nodes.append(replace(plan.node(slot, folder), endpoint=endpoint, master_addr=meeting))
        yield nodes


async def _follow(node: NodeSpec, host_rank: int, health: HealthState) -> None:
    outpost = HeadlessNode(node, host_rank, health)
    signals.handle(outpost.drain)
    await outpost.run()


async def _serve(
    plan: launcher.LaunchPlan, fronts: list[NodeProcess], membership: Membership
) -> None:
    """A node that fails takes the others with it, so that whatever runs us starts them again."""

    def drain() -> bool:
        draining = [front.drain() for front in fronts]
        return any(draining)

    async def serve_one(node_id: str, front: NodeProcess) -> None:
        addresses = asyncio.Queue[str]()

        def hear(news: NodeEvent) -> None:
            if news.address:
                addresses.put_nowait(news.address)

        async def hold_lease() -> None:
            address = await addresses.get()  # every incarnation has the same
            print(f"{node_id} is ready at {address} ({launcher.describe(plan)})", flush=True)
            await registry.hold_lease(MemberKind.NODES, address)

        lease = asyncio.create_task(hold_lease())
        try:
            await front.run(hear)
        finally:
            lease.cancel()
            await asyncio.wait([lease])

    async with membership.registry() as registry:
        signals.handle(drain)
        await ranks.until_all(*map(serve_one, (slot.id for slot in plan.assignments), fronts))

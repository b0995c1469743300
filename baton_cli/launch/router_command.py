"""`baton router`: one router of a cluster across hosts."""

import asyncio
import logging

import uvloop

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.core.settings import ClusterSettings
from baton.registry.base import MemberKind
from baton_cli.launch import launcher, signals
from baton_cli.launch.membership import Membership
from router.process import RouterProcess
from router.spec import RouterSpec

log = logging.getLogger(__name__)


def run(order: launcher.ServeConfig, cluster: ClusterSettings, peer_port: int) -> None:
    model, settings, checkpoint = order.model, order.router, order.checkpoint
    launcher.start_telemetry("router", order.telemetry)
    membership = Membership.of(cluster, order.tls, settings.host, peer_port)
    with signals.interruptible(), launcher.listen(settings.host, settings.port) as listener:
        url = launcher.url_of(listener)
        folder = hub.fetch_metadata(model, checkpoint.revision)
        config = ModelConfig.read(folder, checkpoint.hf_overrides)
        spec = RouterSpec(
            model, config, settings, listener.detach(), membership.credentials, order.telemetry
        )
        uvloop.run(_serve(spec, membership, url))


async def _serve(spec: RouterSpec, membership: Membership, url: str) -> None:
    async with membership.registry() as registry:
        router = RouterProcess(spec, registry, waits_for_all=False)
        router.prefer_own_checkpoint()
        signals.handle(router.drain)
        async with (
            router.peers.listening(membership.endpoint) as address,
            asyncio.TaskGroup() as tasks,
        ):
            lease = tasks.create_task(registry.hold_lease(MemberKind.ROUTERS, address))
            print(f"The router is listening at {url}", flush=True)
            log.info(
                "waiting for a decode or mixed node in the cluster %r", membership.cluster_name
            )
            await router.run(lambda: log.info("a node has answered, so requests are taken"))
            lease.cancel()

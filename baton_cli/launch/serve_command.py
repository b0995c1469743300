"""`baton serve`: runs a cluster until it is told to stop."""

import asyncio
import json
import logging
import shlex
import socket
from functools import partial

from baton.core.addresses import is_loopback
from baton.core.settings import (
    Device,
    Disaggregate,
    EngineSettings,
    TopologySettings,
    TransferSettings,
)
from baton_cli.launch import launcher, signals
from baton_cli.launch.device_assignment import DeviceAssignment, assign_topology
from baton_cli.launch.specs import DeviceInfo

log = logging.getLogger(__name__)


def run(order: launcher.ServeConfig) -> None:
    launcher.start_telemetry("launcher", order.telemetry)
    with signals.interruptible(), launcher.listen(order.router.host, order.router.port) as listener:
        asyncio.run(_run(launcher.prepare(order, partial(arrange, order)), listener))


def arrange(
    order: launcher.ServeConfig, survey: DeviceInfo, engine: EngineSettings
) -> list[DeviceAssignment]:
    """Lays out the nodes that were asked for. On one GPU the default is one mixed node."""
    has_one_gpu = survey.device is Device.CUDA and len(survey.memories) == 1
    if not has_one_gpu or _names_a_topology(order):
        return assign_topology(order.topology, survey, engine)
    slots = assign_topology(TopologySettings(mixed=1), survey, engine)
    log.info(
        "starting one mixed node: there is one GPU, on which a prefill and a decode node would "
        "take turns and be slower; --prefill 1 --decode 1 starts both"
    )
    return slots


def _names_a_topology(order: launcher.ServeConfig) -> bool:
    """A flag that only has a meaning with a prefill node counts as asking for one."""
    return (
        order.topology != TopologySettings()
        or order.transfer != TransferSettings()
        or order.router.rebalance
        or order.router.disaggregate is Disaggregate.AUTO
    )


async def _run(plan: launcher.LaunchPlan, listener: socket.socket) -> None:
    signals.handle(drain=lambda: False)
    url = launcher.url_of(listener)
    async with launcher.launch(plan, listener) as cluster:
        signals.handle(cluster.drain)
        print(_welcome(plan, url), flush=True)
        await cluster.supervise()


def _welcome(plan: launcher.LaunchPlan, url: str) -> str:
    router = plan.serve_config.router
    body = {
        "model": router.served_model_name or plan.serve_config.model,
        "messages": [{"role": "user", "content": "What is a relay race?"}],
        "max_tokens": 64,
    }
    curl = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if router.api_key else ""
    is_shut = not router.admin_key and (router.api_key or not is_loopback(router.host))
    needs = " (it needs --admin-key)" if is_shut else ""
    return (
        f"\nBaton is ready at {url} ({launcher.describe(plan)})\n\n"
        f"  {shlex.join(curl)}{key} -d {shlex.quote(json.dumps(body))}\n\n"
        f"Console: {url}/{needs}\n"
    )

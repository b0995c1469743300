"""A node that spans hosts: what its flags mean, and the life of each host but the first."""

import asyncio
import logging
from urllib.parse import urlsplit

from baton.core.addresses import Endpoint, is_loopback
from baton.core.errors import BatonError
from baton.core.node import NodeState
from baton.core.settings import NodeSettings
from baton.node.health import HealthState
from baton.node.server import DRAIN_OVERTIME_S
from baton.node.spec import NodeSpec, RankSpec
from baton_cli.launch import ranks

log = logging.getLogger(__name__)

_PULSE_S = 1.0


def meeting_of(settings: NodeSettings, size: int) -> Endpoint | None:
    """Where rank 0 waits for the other hosts' ranks, if there are any."""
    hosts, address = settings.nnodes, settings.dist_init_addr
    if settings.node_rank >= hosts:
        raise BatonError(f"--node-rank is {settings.node_rank}, and must be below --nnodes {hosts}")
    if hosts == 1:
        return None
    if size % hosts:
        raise BatonError(
            f"--tensor-parallel-size is {size}; it counts the ranks on all hosts, so it must be a "
            f"multiple of --nnodes {hosts}"
        )
    if settings.data_parallel_size > 1:
        raise BatonError("--data-parallel-size is for nodes on one host; leave out it or --nnodes")
    if address is None:
        raise BatonError("--nnodes needs --dist-init-addr HOST:PORT, the same on every host")
    host, port = _split(address)
    if is_loopback(settings.host) and not is_loopback(host):
        raise BatonError(
            f"other hosts could not reach --host {settings.host}; listen on 0.0.0.0 or ::"
        )
    return Endpoint(settings.host, port, host)


def _split(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.removeprefix('tcp://')}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise BatonError(f"--dist-init-addr is {address!r}; write it like 10.0.0.1:29500")


class HeadlessNode:
    """Keeps ranks that follow a rank 0 on another host. It has no front, and holds no lease."""

    def __init__(self, node: NodeSpec, host_rank: int, health: HealthState) -> None:
        self._spec = RankSpec(node, host_rank * len(node.environments))
        self._health = health
        self._is_serving = False
        self._patience = asyncio.timeout(None)

    def drain(self) -> bool:
        """A drain is rank 0's to run, and it needs every rank until the end."""
        if self._is_serving and not self._health.is_leaving:
            wait_s = self._spec.node.grace_s + DRAIN_OVERTIME_S
            log.info("waiting up to %g s for host 0 to drain", wait_s)
            self._health.is_leaving = True
            self._patience.reschedule(asyncio.get_running_loop().time() + wait_s)
        return self._is_serving

    async def run(self) -> None:
        """Raises when the node ends, unless it was told to leave."""
        try:
            async with self._patience, ranks.started(self._spec, lambda _: None) as (first, _):
                self._is_serving = True
                print(f"Rank {self._spec.rank} has joined rank 0", flush=True)
                await ranks.until_first(first.receive(bool), self._pulse())
        except (BatonError, TimeoutError):
            if not self._health.is_leaving:
                raise

    async def _pulse(self) -> None:
        while True:  # whether the node makes progress is for host 0 to say
            self._health.update(NodeState.READY)
            await asyncio.sleep(_PULSE_S)

"""Writes random bytes into a running node's spare block, and asks the node what arrived."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from baton.core.errors import BatonError
from baton.core.messages import Trial, TrialResult
from baton.core.settings import Device, TransferProtocol
from baton.core.shipping import TRIAL_GRANT, PoolHandle
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from baton_cli.doctor.report import Finding, Verdict
from transfer import transports
from transfer.errors import TransferError
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.route import Route
from transfer.transport import Site

_SAME_HOST = "It works only where both processes see each other's pids and devices."
_REMEDIES = {
    "ipc": _SAME_HOST,
    "shm": _SAME_HOST,
    "rdma": "Check --rdma-devices on both sides, and that `ib_write_bw` works between them.",
    "tcp": "Let this host reach every port of the node's; its KV port is picked at start-up.",
}


async def examine(address: str, credentials: Credentials, site: Site) -> list[Finding]:
    outbox: asyncio.Queue[bytes] = asyncio.Queue()
    try:
        async with streams.dial(address, credentials, outbox) as stream:

            async def look() -> TrialResult:
                outbox.put_nowait(codec.encode([Trial()]))
                [result] = codec.decode(await asyncio.wait_for(stream.receive(), site.timeout_s))
                assert isinstance(result, TrialResult)
                return result

            pool = (await look()).pool
            findings = [await _try(a.transport, pool, site, look) for a in pool.addresses]
    except (streams.StreamClosedError, TimeoutError) as error:
        remedy = (
            "Give a node's `address` from /cluster, the cluster's BATON_CLUSTER_TOKEN, and its "
            "--tls-* flags if it has them."
        )
        return [Finding("Peer", Verdict.PROBLEM, f"{address}: {str(error) or 'no answer'}", remedy)]
    if any(finding.verdict is Verdict.OK for finding in findings):
        return findings
    return [replace(finding, verdict=Verdict.PROBLEM) for finding in findings]


async def _try(
    name: str, target: PoolHandle, site: Site, look: Callable[[], Awaitable[TrialResult]]
) -> Finding:
    subject = f"Peer, {name}"
    try:
        sent_crc32, detail = await asyncio.to_thread(_write, name, target, site)
    except (BatonError, TransferError) as error:
        return Finding(subject, Verdict.NOTE, str(error), _REMEDIES[name])
    if (await look()).spare_crc32 != sent_crc32:
        remedy = "Try again: a node that connects writes there too. If it stays, avoid this route."
        return Finding(subject, Verdict.PROBLEM, "Other bytes arrived than were sent.", remedy)
    return Finding(subject, Verdict.OK, detail)


def _write(name: str, target: PoolHandle, site: Site) -> tuple[int, str]:
    if any(address.transport == "shm" for address in target.addresses):
        site = replace(site, device=Device.CPU)
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        pool = allocate(replace(target.spec, num_blocks=1), site.device, Path(folder))
        pool.data.random_()
        messager = CacheMessager(pool, transports.start(TransferProtocol(name), pool, site))
        with closing(Route(messager, target, name)) as route:
            route.send([0], [target.spec.spare_block], TRIAL_GRANT)  # waits for the connection
            took_ms = route.send([0], [target.spec.spare_block], TRIAL_GRANT).layers[-1].sent_ms
        detail = f"{len(pool.data):,} bytes arrived intact, in {took_ms:.2f} ms."
        return messager.spare_checksum(), detail

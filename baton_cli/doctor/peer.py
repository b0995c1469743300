"""Checks each transport to a running node, by writing random bytes into its probe block."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from baton.core.errors import BatonError
from baton.core.kv_transfer import PROBE_GRANT, PoolHandle
from baton.core.messages import ProbeTransfer, ProbeTransferReply
from baton.core.settings import Device, TransferProtocol
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from baton_cli.doctor.report import Finding, Severity
from transfer import transports
from transfer.errors import TransferError
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.probe import TransportProbe
from transfer.transport import TransportConfig

_SAME_HOST = "It works only where both processes see each other's pids and devices."
_REMEDIES = {
    "ipc": _SAME_HOST,
    "shm": _SAME_HOST,
    "rdma": "Check --rdma-devices on both sides, and that `ib_write_bw` works between them.",
    "tcp": "Let this host reach every port of the node's; its KV port is picked at start-up.",
}


async def check(address: str, credentials: Credentials, config: TransportConfig) -> list[Finding]:
    """Returns a finding for each transport. A failed one is a problem only if all fail."""
    outbox: asyncio.Queue[bytes] = asyncio.Queue()
    try:
        async with streams.dial(address, credentials, outbox) as stream:

            async def query_node() -> ProbeTransferReply:
                outbox.put_nowait(codec.encode([ProbeTransfer()]))
                [result] = codec.decode(await asyncio.wait_for(stream.receive(), config.timeout_s))
                assert isinstance(result, ProbeTransferReply)
                return result

            pool = (await query_node()).pool
            findings = [
                await _check_transport(a.transport, pool, config, query_node)
                for a in pool.addresses
            ]
    except (streams.StreamClosedError, TimeoutError) as error:
        remedy = (
            "Give a node's `address` from /cluster, the cluster's BATON_CLUSTER_TOKEN, and its "
            "--tls-* flags if it has them."
        )
        return [
            Finding("Peer", Severity.PROBLEM, f"{address}: {str(error) or 'no answer'}", remedy)
        ]
    if any(finding.severity is Severity.OK for finding in findings):
        return findings
    return [replace(finding, severity=Severity.PROBLEM) for finding in findings]


async def _check_transport(
    name: str,
    target: PoolHandle,
    config: TransportConfig,
    query_node: Callable[[], Awaitable[ProbeTransferReply]],
) -> Finding:
    subject = f"Peer, {name}"
    try:
        sent_crc32, detail = await asyncio.to_thread(_write, name, target, config)
    except (BatonError, TransferError) as error:
        return Finding(subject, Severity.NOTE, str(error), _REMEDIES[name])
    if (await query_node()).probe_crc32 != sent_crc32:
        remedy = "Try again: a node that connects writes there too. If it stays, avoid this route."
        return Finding(subject, Severity.PROBLEM, "Other bytes arrived than were sent.", remedy)
    return Finding(subject, Severity.OK, detail)


def _write(name: str, target: PoolHandle, config: TransportConfig) -> tuple[int, str]:
    """Sends one random block. Returns its checksum, and a sentence on its size and time."""
    if any(address.transport == "shm" for address in target.addresses):
        config = replace(config, device=Device.CPU)
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        pool = allocate(replace(target.spec, num_blocks=1), config.device, Path(folder))
        pool.data.random_()
        messager = CacheMessager(pool, transports.start(TransferProtocol(name), pool, config))
        with closing(TransportProbe(messager, target, name)) as probe:
            probe.send([0], [target.spec.probe_block], PROBE_GRANT)  # waits for the connection
            took_ms = probe.send([0], [target.spec.probe_block], PROBE_GRANT).layers[-1].sent_ms
        detail = f"{len(pool.data):,} bytes arrived intact, in {took_ms:.2f} ms."
        return messager.probe_checksum(), detail

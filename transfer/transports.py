"""Turns `--cache-transfer-protocol` into transports."""

import logging

from baton.core.errors import BatonError
from baton.core.settings import TransferProtocol
from transfer.errors import TransferError
from transfer.ipc import IpcTransport
from transfer.pool import Pool
from transfer.rdma import RdmaTransport
from transfer.shm import ShmTransport
from transfer.tcp.transport import TcpTransport
from transfer.transport import Transport, TransportConfig

log = logging.getLogger(__name__)

# The best first.
TRANSPORTS: dict[TransferProtocol, type[Transport]] = {
    TransferProtocol.IPC: IpcTransport,
    TransferProtocol.SHM: ShmTransport,
    TransferProtocol.RDMA: RdmaTransport,
    TransferProtocol.TCP: TcpTransport,
}


def candidates(protocol: TransferProtocol, site: TransportConfig) -> list[TransferProtocol]:
    """The transports worth trying. One that was asked for and is not there is an error."""
    for name in _asked_for(protocol, site):
        if lack := TRANSPORTS[name].unavailable_reason(site):
            raise _unavailable(name, lack)
    if protocol is not TransferProtocol.AUTO:
        return [protocol]
    return [name for name, kind in TRANSPORTS.items() if not kind.unavailable_reason(site)]


def start(protocol: TransferProtocol, pool: Pool, site: TransportConfig) -> dict[str, Transport]:
    started: dict[str, Transport] = {}
    for name in candidates(protocol, site):
        try:
            started[name.value] = TRANSPORTS[name](pool, site)
        except TransferError as error:
            if name in _asked_for(protocol, site):
                raise _unavailable(name, str(error)) from error
            log.warning("going on without %s: %s", name, error)
    return started


def _asked_for(protocol: TransferProtocol, site: TransportConfig) -> list[TransferProtocol]:
    if protocol is TransferProtocol.AUTO:
        return [TransferProtocol.RDMA] if site.rdma_devices else []
    return [protocol]


def _unavailable(name: TransferProtocol, reason: str) -> BatonError:
    return BatonError(f"the transport {name} was asked for and is not there: {reason}")

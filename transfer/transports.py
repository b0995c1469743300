"""Starts the transports that `--cache-transfer-protocol` selects.

`TransferProtocol` is the one list of transports, with the preferred first. To add a transport, add
its name there, and a module `transfer/<name>.py` whose `TRANSPORT` is its class.
"""

import logging
from importlib import import_module

from baton.core.errors import BatonError
from baton.core.settings import TransferProtocol
from transfer.errors import TransferError
from transfer.pool import Pool
from transfer.transport import Transport, TransportConfig

log = logging.getLogger(__name__)

TRANSPORTS: dict[TransferProtocol, type[Transport]] = {
    name: import_module(f"transfer.{name}").TRANSPORT
    for name in TransferProtocol
    if name is not TransferProtocol.AUTO
}


def candidates(protocol: TransferProtocol, config: TransportConfig) -> list[TransferProtocol]:
    """Returns the transports that may work here. Raises if a required one is unavailable."""
    for name in _required(protocol, config):
        if reason := TRANSPORTS[name].unavailable_reason(config):
            raise _unavailable(name, reason)
    if protocol is not TransferProtocol.AUTO:
        return [protocol]
    return [name for name, kind in TRANSPORTS.items() if not kind.unavailable_reason(config)]


def start(protocol: TransferProtocol, pool: Pool, config: TransportConfig) -> dict[str, Transport]:
    """Starts every candidate, the preferred first. Only a required one's failure is an error."""
    started: dict[str, Transport] = {}
    for name in candidates(protocol, config):
        try:
            started[name.value] = TRANSPORTS[name](pool, config)
        except TransferError as error:
            if name in _required(protocol, config):
                raise _unavailable(name, str(error)) from error
            log.warning("going on without %s: %s", name, error)
    return started


def _required(protocol: TransferProtocol, config: TransportConfig) -> list[TransferProtocol]:
    """Returns the transports that the user asked for, by name or with `--rdma-devices`."""
    if protocol is TransferProtocol.AUTO:
        return [TransferProtocol.RDMA] if config.rdma_devices else []
    return [protocol]


def _unavailable(name: TransferProtocol, reason: str) -> BatonError:
    return BatonError(f"the transport {name} was asked for and is not there: {reason}")

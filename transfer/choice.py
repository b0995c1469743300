"""Turns `--cache-transfer-protocol` into a transport."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from baton.core.errors import BatonError
from baton.core.settings import Device, TransferProtocol
from transfer.ipc import IpcTransport
from transfer.shm import ShmTransport
from transfer.transport import Transport


class Kind(NamedTuple):
    device: Device  # where its pools are
    create: Callable[[torch.Size, Path], Transport]


TRANSPORTS = {
    TransferProtocol.IPC: Kind(Device.CUDA, IpcTransport),
    TransferProtocol.SHM: Kind(Device.CPU, ShmTransport),
}


def choose(protocol: TransferProtocol, device: Device) -> TransferProtocol:
    if protocol is TransferProtocol.AUTO:
        return next(name for name, kind in TRANSPORTS.items() if kind.device is device)
    kind = TRANSPORTS[protocol]
    if kind.device is not device:
        raise BatonError(
            f"--cache-transfer-protocol {protocol} needs --device {kind.device}, "
            f"and the device is {device}"
        )
    return protocol

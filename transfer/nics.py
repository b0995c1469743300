"""Finds this host's RDMA ports, and the one nearest a GPU."""

import os
from pathlib import Path
from typing import NamedTuple

from transfer.errors import TransferError

SYSFS = Path("/sys")


class Port(NamedTuple):
    name: str  # as UCX spells it: mlx5_0:1
    is_active: bool
    place: Path  # of its NIC, in the tree of buses


def ports(sysfs: Path = SYSFS) -> list[Port]:
    return [
        Port(
            f"{port.parents[1].name}:{port.name}",
            (port / "state").read_text().split()[-1] == "ACTIVE",
            (port.parents[1] / "device").resolve(),
        )
        for port in sorted(sysfs.glob("class/infiniband/*/ports/*"))
    ]


def choose(wanted: str | None, gpu_bus_id: str | None, sysfs: Path = SYSFS) -> list[str]:
    """The ports that `--rdma-devices` names; else the nearest to the GPU; with no GPU, all."""
    active = [port for port in ports(sysfs) if port.is_active]
    if not active:
        raise TransferError("this host has no active RDMA port")
    if wanted:
        return [_named(name.strip(), active) for name in wanted.split(",")]
    if gpu_bus_id is None:
        return [port.name for port in active]
    gpu = (sysfs / "bus/pci/devices" / gpu_bus_id).resolve()

    def nearness(port: Port) -> tuple[int, bool]:
        shared_switches = len(Path(os.path.commonpath([gpu, port.place])).parts)
        return shared_switches, _numa_node(gpu) == _numa_node(port.place)

    return [max(active, key=nearness).name]


def _named(name: str, active: list[Port]) -> str:
    for port in active:
        if name in (port.name, port.name.partition(":")[0]):
            return port.name
    found = ", ".join(port.name for port in active)
    raise TransferError(f"--rdma-devices names {name!r}, and the active ports are {found}")


def _numa_node(place: Path) -> str | None:
    path = place / "numa_node"
    return path.read_text() if path.exists() else None

"""Finds the RDMA ports that this process can use, and the one nearest a GPU."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from transfer.errors import TransferError

SYSFS = Path("/sys")
DEVICE_FILES = Path("/dev/infiniband")


class Port(NamedTuple):
    """One port of an RDMA NIC, as sysfs describes it."""

    name: str  # as UCX spells it: mlx5_0:1
    is_active: bool
    pci_path: Path  # of its NIC in sysfs
    can_open: bool  # a container sees every NIC in sysfs, and can open only those it was given
    link_layer: str  # InfiniBand or Ethernet
    gbit_per_s: float
    is_mlx5: bool  # the libibverbs in NIXL's wheel has no provider for any other NIC


def ports(sysfs: Path = SYSFS) -> list[Port]:
    """Returns every RDMA port on the host, whether or not it is usable."""
    openable = {
        _read(verbs / "ibdev")
        for verbs in sysfs.glob("class/infiniband_verbs/uverbs*")
        if _can_open(DEVICE_FILES / verbs.name)
    }
    found = []
    for port in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        nic = port.parents[1]
        found.append(
            Port(
                name=f"{nic.name}:{port.name}",
                is_active=_read(port / "state").endswith(" ACTIVE"),
                pci_path=(nic / "device").resolve(),
                can_open=nic.name in openable,
                link_layer=_read(port / "link_layer"),
                gbit_per_s=float(_read(port / "rate").partition(" ")[0] or 0),
                is_mlx5=(nic / "device/driver").resolve().name.startswith("mlx5"),
            )
        )
    return found


def choose(wanted: str | None, gpu_bus_id: str | None, sysfs: Path = SYSFS) -> list[str]:
    """Returns the names of the ports to use.

    These are the ports in `wanted` (`--rdma-devices`), if given. Otherwise they are the fastest
    fabric's ports, or only its port nearest the GPU if there is a GPU.
    """
    active = [port for port in ports(sysfs) if port.is_active]
    if not active:
        raise TransferError("this host has no active RDMA port")
    usable = [port for port in active if port.can_open]
    if not usable:
        raise TransferError(
            f"this process can open none of the active RDMA ports ({_names(active)}); "
            f"it needs to read and write their files in {DEVICE_FILES}"
        )
    if wanted:
        return [_find_by_name(name.strip(), usable).name for name in wanted.split(",")]
    fabric = _fastest_fabric([port for port in usable if port.is_mlx5] or usable)
    if gpu_bus_id is None:
        return [port.name for port in fabric]
    gpu = (sysfs / "bus/pci/devices" / gpu_bus_id).resolve()

    def proximity(port: Port) -> tuple[int, bool]:
        shared_switches = len(Path(os.path.commonpath([gpu, port.pci_path])).parts)
        return shared_switches, _read(gpu / "numa_node") == _read(port.pci_path / "numa_node")

    return [max(fabric, key=proximity).name]


def without_provider(names: list[str], sysfs: Path = SYSFS) -> list[str]:
    """Returns those of the named ports that NIXL's wheel has no driver for."""
    return [port.name for port in ports(sysfs) if port.name in names and not port.is_mlx5]


def _fastest_fabric(usable: list[Port]) -> list[Port]:
    """Returns the ports of the link layer with the most bandwidth. InfiniBand wins a tie.

    InfiniBand and Ethernet ports cannot reach each other, so the choice must not depend on the GPU.
    """
    by_layer: defaultdict[str, list[Port]] = defaultdict(list)
    for port in usable:
        by_layer[port.link_layer].append(port)

    def score(layer: str) -> tuple[float, bool]:
        return sum(port.gbit_per_s for port in by_layer[layer]), layer == "InfiniBand"

    return by_layer[max(by_layer, key=score)]


def _find_by_name(name: str, usable: list[Port]) -> Port:
    for port in usable:
        if name in (port.name, port.name.partition(":")[0]):
            return port
    raise TransferError(
        f"--rdma-devices names {name!r}, and the active ports are {_names(usable)}, "
        "of those that this process can open"
    )


def _names(listed: list[Port]) -> str:
    return ", ".join(port.name for port in listed)


def _can_open(device: Path) -> bool:
    """Tries to open the device, since a cgroup can forbid one whose file is writable."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError:
        return False
    return True


def _read(attribute: Path) -> str:
    """Reads a sysfs attribute. Returns "" if it is missing or unreadable, as on a dead link."""
    try:
        return attribute.read_text().strip()
    except OSError:
        return ""

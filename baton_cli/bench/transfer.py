"""`baton bench transfer`: each transport's rate beside a bare copy over the same link."""

import asyncio

from rich.console import Console

from baton.core.settings import Device, TransferSettings
from baton_cli.bench.harness import Report, make_table
from baton_cli.bench.specs import TransferRate, TransferSenderSpec
from baton_cli.launch.child_process import query_child


def run(settings: TransferSettings, device: Device, size_mib: int | None) -> Report:
    spec = TransferSenderSpec(device, settings, size_mib)
    with Console(stderr=True).status("Timing transfers"):
        sender = "baton_cli.bench.entrypoints.transfer_sender"
        rates = asyncio.run(query_child(sender, spec, list[TransferRate]))
    rates.sort(key=lambda rate: (rate.transport, rate.block_bytes))
    caption = f"{rates[0].size_bytes >> 20:,} MiB into another process on this host"
    if any(rate.transport == "rdma" for rate in rates):
        caption += ". The bare copy of rdma is the messager on adjacent blocks"
    headers = "Transport", "Block", "Scattered, GB/s", "Bare copy, GB/s", "Share"
    return Report({"rows": rates}, [make_table(headers, map(_cells, rates), caption=caption)])


def _cells(rate: TransferRate) -> tuple[str, ...]:
    speeds = f"{rate.gb_per_s:,.4g}", f"{rate.bare_gb_per_s:,.4g}"
    return rate.transport, f"{rate.block_bytes >> 10} KiB", *speeds, f"{rate.share:.2f}"

"""`baton bench transfer`: each transport's rate beside a bare copy over the same link."""

import asyncio
import json
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from baton_cli.bench.specs import TransferBench, TransferRate
from baton_cli.launch.child_process import query_child


def report(bench: TransferBench, as_json: bool) -> None:
    with Console(stderr=True).status("Timing transfers"):
        rates = asyncio.run(
            query_child("baton_cli.bench.entrypoints.transfer_sender", bench, list[TransferRate])
        )
    rates.sort(key=lambda rate: (rate.transport, rate.block_bytes))
    if as_json:
        print(json.dumps({"rows": [asdict(rate) | {"share": rate.share} for rate in rates]}))
        return
    table = Table("Transport", "Block", "Scattered, GB/s", "Bare copy, GB/s", "Share")
    table.caption = f"{rates[0].size_bytes >> 20:,} MiB into another process on this host"
    for rate in rates:
        speeds = (f"{speed:,.4g}" for speed in (rate.gb_per_s, rate.bare_gb_per_s))
        table.add_row(rate.transport, f"{rate.block_bytes >> 10} KiB", *speeds, f"{rate.share:.2f}")
    if any(rate.transport == "rdma" for rate in rates):
        table.caption += ". The bare copy of rdma is the messager on adjacent blocks"
    Console().print(table)

"""`baton bench sleep`: what a trainer that shares the device gets back, and how long it waits."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import asdict
from statistics import median

from rich.console import Console
from rich.table import Table

from baton.core.units import gib
from baton_cli.bench.specs import SleepRound, TrainerSpec
from baton_cli.launch import launcher
from baton_cli.launch.child_process import ChildProcess

ROUNDS = 5


def report(order: launcher.ServeConfig, as_json: bool) -> None:
    plan = launcher.prepare(order)
    rounds = asyncio.run(_measure(plan))
    if as_json:
        rows = [asdict(each) | {"returned_share": each.returned_share} for each in rounds]
        print(json.dumps({"cluster": launcher.describe(plan), "rounds": rows}))
        return
    Console().print(table_of(rounds, launcher.describe(plan)))


def table_of(rounds: list[SleepRound], cluster: str) -> Table:
    table = Table("", "Median", "Worst", caption=f"{len(rounds)} rounds, {cluster}")

    def add(
        work: str, values: list[float], show: Callable[[float], str], more_is_worse: bool = True
    ) -> None:
        worst = max(values) if more_is_worse else min(values)
        table.add_row(work, show(median(values)), show(worst))

    shares = [share for each in rounds if (share := each.returned_share) is not None]
    if len(shares) < len(rounds):
        table.add_row("Memory", "unknown: other programs freed some meanwhile")
    else:
        add("Memory awake", [r.awake_bytes for r in rounds], gib)
        add("Memory asleep", [r.asleep_bytes for r in rounds], gib)
        add("Share returned", shares, "{:.1%}".format, more_is_worse=False)
    add("Sleep, level 1", [r.sleep_s for r in rounds], "{:.2f} s".format)
    add("Wake, to a first token", [r.wake_s for r in rounds], "{:.2f} s".format)
    add("A stream's pause in an update", [r.pause_s for r in rounds], "{:.2f} s".format)
    return table


async def _measure(plan: launcher.LaunchPlan) -> list[SleepRound]:
    with launcher.listen(plan.serve_config.router.host, 0) as listener:
        spec = TrainerSpec(launcher.url_of(listener), plan.config, plan.engine, ROUNDS)
        trainer = await ChildProcess.start("baton_cli.bench.entrypoints.trainer", "trainer", spec)
        try:
            await trainer.receive(bool)
            async with launcher.launch(plan, listener):
                trainer.send(True)
                return await trainer.receive(list[SleepRound])
        finally:
            await trainer.stop()

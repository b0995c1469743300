"""`baton bench sleep`: what a trainer that shares the device gets back, and how long it waits."""

import asyncio
import json
from dataclasses import asdict
from statistics import median

from rich.console import Console
from rich.table import Table

from baton.core.units import gib
from baton_cli import launcher
from baton_cli.children.pipes import Child
from baton_cli.children.specs import SleepRound, TrainerSpec

ROUNDS = 5


def report(order: launcher.Order, as_json: bool) -> None:
    plan = launcher.prepare(order)
    rounds = asyncio.run(_measure(plan))
    if as_json:
        rows = [asdict(each) | {"returned_share": each.returned_share} for each in rounds]
        print(json.dumps({"cluster": launcher.describe(plan), "rounds": rows}))
        return
    table = Table("", "Median", "Worst", caption=f"{ROUNDS} rounds, {launcher.describe(plan)}")
    for work, values, worst, show in (
        ("Memory awake", [r.awake_bytes for r in rounds], max, gib),
        ("Memory asleep", [r.asleep_bytes for r in rounds], max, gib),
        ("Share returned", [r.returned_share for r in rounds], min, "{:.1%}".format),
        ("Sleep, level 1", [r.sleep_s for r in rounds], max, "{:.2f} s".format),
        ("Wake, to a first token", [r.wake_s for r in rounds], max, "{:.2f} s".format),
        ("A stream's pause in an update", [r.pause_s for r in rounds], max, "{:.2f} s".format),
    ):
        table.add_row(work, show(median(values)), show(worst(values)))
    Console().print(table)


async def _measure(plan: launcher.Plan) -> list[SleepRound]:
    with launcher.listen(plan.order.router.host, 0) as listener:
        spec = TrainerSpec(launcher.url_of(listener), plan.config, plan.engine, ROUNDS)
        trainer = await Child.start("trainer", "trainer", spec)
        try:
            await trainer.report(bool)
            async with launcher.launch(plan, listener):
                trainer.tell(True)
                return await trainer.report(list[SleepRound])
        finally:
            await trainer.stop()

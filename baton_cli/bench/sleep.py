"""`baton bench sleep`: what a trainer that shares the device gets back, and how long it waits."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from statistics import median

from baton.core.units import gib
from baton_cli.bench.harness import Report, make_table, running_child, running_cluster
from baton_cli.bench.specs import SleepRound, TrainerSpec
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

ROUNDS = 5
_Rows = dict[str, tuple[str, Callable[[float], str]]]  # a field's label and format
_MEMORY_ROWS: _Rows = {
    "awake_bytes": ("Memory awake", gib),
    "asleep_bytes": ("Memory asleep", gib),
    "returned_share": ("Share returned", "{:.1%}".format),
}
_TIME_ROWS: _Rows = {
    "sleep_s": ("Sleep, level 1", "{:.2f} s".format),
    "wake_s": ("Wake, to a first token", "{:.2f} s".format),
    "pause_s": ("A stream's pause in an update", "{:.2f} s".format),
}


def run(config: ServeConfig) -> Report:
    plan = launcher.prepare(config)
    return summarize(asyncio.run(_measure(plan)), launcher.describe(plan))


def summarize(rounds: list[SleepRound], cluster: str) -> Report:
    """Reports each figure's median and worst value over the rounds."""
    records = [asdict(each) | {"returned_share": each.returned_share} for each in rounds]
    knows_memory = all(each.returned_share is not None for each in rounds)
    rows = [] if knows_memory else [["Memory", "unknown: other programs freed some meanwhile"]]
    for name, (label, text) in (_MEMORY_ROWS | _TIME_ROWS if knows_memory else _TIME_ROWS).items():
        values = [getattr(each, name) for each in rounds]
        worst = min(values) if name == "returned_share" else max(values)
        rows.append([label, text(median(values)), text(worst)])
    table = make_table(("", "Median", "Worst"), rows, caption=f"{len(rounds)} rounds, {cluster}")
    return Report({"cluster": cluster, "rounds": records}, [table])


async def _measure(plan: LaunchPlan) -> list[SleepRound]:
    spec = TrainerSpec(plan.config, plan.engine, ROUNDS)
    async with running_child("baton_cli.bench.entrypoints.trainer", spec) as trainer:
        await trainer.receive(bool)  # it notes the memory in use before the cluster starts
        async with running_cluster(plan) as cluster:
            trainer.send(cluster.client.server.url)
            return await trainer.receive(list[SleepRound])

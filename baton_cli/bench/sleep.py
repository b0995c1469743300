"""`baton bench sleep`: what a trainer that shares the device gets back, and how long it waits."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median

from baton.core.units import gib
from baton_cli.bench.harness import Report, column, make_table, running_child, running_cluster
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

ROUNDS = 5


@dataclass(frozen=True)
class SleepRound:
    """What the trainer measured in one round of sleep, wake and weight update."""

    awake_bytes: int  # this and the next include the nodes' CUDA contexts
    asleep_bytes: int
    sleep_s: float
    wake_s: float
    pause_s: float

    @property
    def returned_share(self) -> float | None:
        """The share of memory that sleep freed. None if other programs freed more meanwhile."""
        if min(self.awake_bytes, self.asleep_bytes) <= 0:
            return None
        return 1 - self.asleep_bytes / self.awake_bytes


@dataclass(frozen=True)
class _Row:
    """One figure over all rounds."""

    figure: str = column("")
    median: str = column("Median")
    worst: str = column("Worst")


# Each figure's label, its format, and the function that picks its worst value.
_Figures = dict[str, tuple[str, Callable[[float], str], Callable[[list[float]], float]]]
_MEMORY_FIGURES: _Figures = {
    "awake_bytes": ("Memory awake", gib, max),
    "asleep_bytes": ("Memory asleep", gib, max),
    "returned_share": ("Share returned", "{:.1%}".format, min),
}
_TIME_FIGURES: _Figures = {
    "sleep_s": ("Sleep, level 1", "{:.2f} s".format, max),
    "wake_s": ("Wake, to a first token", "{:.2f} s".format, max),
    "pause_s": ("A stream's pause in an update", "{:.2f} s".format, max),
}


def run(config: ServeConfig) -> Report:
    plan = launcher.prepare(config)
    return summarize(asyncio.run(_measure(plan)), launcher.describe(plan))


def summarize(rounds: list[SleepRound], cluster: str) -> Report:
    """Reports each figure's median and worst value over the rounds."""
    records = [asdict(each) | {"returned_share": each.returned_share} for each in rounds]
    figures, caption, rows = _MEMORY_FIGURES | _TIME_FIGURES, f"{len(rounds)} rounds", []
    if any(each.returned_share is None for each in rounds):
        figures, caption = _TIME_FIGURES, f"{caption}. Memory is unknown: other programs freed some"
    for name, (label, text, worst) in figures.items():
        values = [getattr(each, name) for each in rounds]
        rows.append(_Row(label, text(median(values)), text(worst(values))))
    return Report({"cluster": cluster, "rounds": records}, [make_table(rows, cluster, caption)])


async def _measure(plan: LaunchPlan) -> list[SleepRound]:
    async with running_child("trainer", plan.config, plan.engine) as trainer:
        await trainer.receive(bool)  # it notes the memory in use before the cluster starts
        async with running_cluster(plan) as cluster:
            trainer.send(cluster.client.server.url)
            return await trainer.receive(list[SleepRound])

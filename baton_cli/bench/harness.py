"""What all benchmarks share: starting clusters and helper processes, and reporting results.

A benchmark is a module with a table of workloads, and a `run` function that returns a `Report`.
"""

import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace

import typer
from rich.console import Console
from rich.table import Table

from baton.core.settings import EngineSettings, TopologySettings
from baton_cli.api_client import ApiClient
from baton_cli.bench.timer import ClusterTimer
from baton_cli.flags import ServerSettings
from baton_cli.launch import launcher
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.device_assignment import assign_topology
from baton_cli.launch.launcher import LaunchPlan


@dataclass(frozen=True)
class Report:
    """A benchmark's results, in both forms that it can print."""

    data: Mapping[str, object]  # for --json; values may be dataclasses
    display: Sequence[Table | str]
    succeeded: bool = True

    def to_json(self) -> str:
        return json.dumps(self.data, default=asdict)

    def show(self, as_json: bool) -> None:
        """Prints the results, and exits with 1 if the benchmark did not succeed."""
        for item in [self.to_json()] if as_json else self.display:
            (print if isinstance(item, str) else Console(markup=False).print)(item)
        if not self.succeeded:
            raise typer.Exit(1)


def make_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", caption: str = ""
) -> Table:
    """Builds a table. A row may have fewer cells than there are headers."""
    table = Table(*headers, title=title, caption=caption)
    for row in rows:
        table.add_row(*row)
    return table


def with_engine(plan: LaunchPlan, engine: EngineSettings) -> LaunchPlan:
    return replace(plan, serve_config=replace(plan.serve_config, engine=engine))


def with_mixed_nodes(plan: LaunchPlan, count: int = 1) -> LaunchPlan:
    """Replaces the plan's topology, without probing the devices again."""
    topology = TopologySettings(mixed=count)
    return replace(plan, assignments=assign_topology(topology, plan.device_info, plan.engine))


@asynccontextmanager
async def running_cluster(plan: LaunchPlan) -> AsyncIterator[ClusterTimer]:
    """Runs the plan's cluster on a free port, and gives a timer that is connected to it."""
    with launcher.listen(plan.serve_config.router.host, 0) as listener:
        server = ServerSettings(launcher.url_of(listener))
        async with launcher.launch(plan, listener) as supervisor, ApiClient(server) as client:
            yield ClusterTimer(client, plan.config.vocab_size, supervisor.max_model_len)


@asynccontextmanager
async def running_child(
    module: str, spec: object, descriptors: Sequence[int] = ()
) -> AsyncIterator[ChildProcess]:
    """Runs an entry point, given by its full module name, for the length of the block."""
    child = await ChildProcess.start(module, module.split(".")[-1], spec, descriptors=descriptors)
    try:
        yield child
    finally:
        await child.stop()

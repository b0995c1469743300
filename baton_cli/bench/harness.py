"""What all benchmarks share: starting clusters and helper processes, and reporting results.

A benchmark is a module with a table of workloads, a dataclass of `column`s for one row of results,
and a `run` function that returns a `Report`.
"""

import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import typer
from rich.console import Console
from rich.table import Table

from baton.core.settings import TopologySettings
from baton_cli.api_client import ApiClient
from baton_cli.bench.timer import ClusterTimer
from baton_cli.flags import ServerSettings
from baton_cli.launch import launcher
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.device_assignment import assign_topology
from baton_cli.launch.launcher import LaunchPlan

T = TypeVar("T")


def column(
    header: str, text: str | Callable[[Any], str] = "{}", if_none: str = "", **options: Any
) -> Any:
    """Declares a field that tables show. `text` is a format string or a function of the value."""
    to_text = text.format if isinstance(text, str) else text

    def cell(value: object) -> str:
        return if_none if value is None else to_text(value)

    return field(metadata={"header": header, "cell": cell}, **options)


def make_table(rows: Sequence[Any], title: str = "", caption: str = "") -> Table | str:
    """Builds a table of the rows' `column`s. Without rows, there is only the title."""
    if not rows:
        return title
    columns = [each for each in fields(rows[0]) if each.metadata]
    table = Table(*(each.metadata["header"] for each in columns), title=title, caption=caption)
    for row in rows:
        table.add_row(*(each.metadata["cell"](getattr(row, each.name)) for each in columns))
    return table


@dataclass(frozen=True)
class Skipped:
    """A workload that could not be measured."""

    work: str = column("Not measured")
    reason: str = column("Reason")


@dataclass(frozen=True)
class Report:
    """A benchmark's results, in both forms that it can print."""

    data: Mapping[str, object]  # for --json; values may be dataclasses
    display: Sequence[Table | str]
    succeeded: bool = True

    @classmethod
    def of_rows(
        cls,
        cluster: str,
        rows: Sequence[object],
        caption: str = "",
        skipped: Sequence[Skipped] = (),
        **more_data: object,
    ) -> Self:
        """Reports one table of results, under the description of the cluster that gave them."""
        data = {"cluster": cluster, **more_data, "rows": rows, "skipped": skipped}
        return cls(data, [make_table(rows, cluster, caption), make_table(skipped)])

    def to_json(self) -> str:
        return json.dumps(self.data, default=asdict)

    def show(self, as_json: bool) -> None:
        """Prints the results, and exits with 1 if the benchmark did not succeed."""
        for item in [self.to_json()] if as_json else filter(None, self.display):
            (print if isinstance(item, str) else Console(markup=False).print)(item)
        if not self.succeeded:
            raise typer.Exit(1)


def with_mixed_nodes(plan: LaunchPlan, count: int = 1) -> LaunchPlan:
    """Replaces the plan's topology, without probing the devices again."""
    topology = TopologySettings(mixed=count)
    return replace(plan, assignments=assign_topology(topology, plan.device_info, plan.engine))


@asynccontextmanager
async def running_cluster(plan: LaunchPlan, **engine_changes: Any) -> AsyncIterator[ClusterTimer]:
    """Runs the plan's cluster on a free port, and gives a timer that is connected to it."""
    engine = replace(plan.serve_config.engine, **engine_changes)
    plan = replace(plan, serve_config=replace(plan.serve_config, engine=engine))
    with launcher.listen(plan.serve_config.router.host, 0) as listener:
        server = ServerSettings(launcher.url_of(listener))
        async with launcher.launch(plan, listener) as supervisor, ApiClient(server) as client:
            yield ClusterTimer(client, plan.config.vocab_size, supervisor.max_model_len)


@asynccontextmanager
async def running_child(
    name: str, *arguments: object, descriptors: Sequence[int] = ()
) -> AsyncIterator[ChildProcess]:
    """Runs `main(parent, *arguments)` of a module in `entrypoints/`, until the block ends."""
    package = "baton_cli.bench.entrypoints"
    child = await ChildProcess.start(package, name, (name, arguments), descriptors=descriptors)
    try:
        yield child
    finally:
        await child.stop()


async def ask_child(kind: type[T], name: str, *arguments: object) -> T:
    """Runs a module in `entrypoints/` for its one answer, which keeps torch out of this process."""
    async with running_child(name, *arguments) as child:
        return await child.receive(kind)

"""Plots the layouts that were rated: as bars in the terminal, and into a file."""

from pathlib import Path

from rich.bar import Bar
from rich.table import Table

from baton_cli.planner.trials import Rated


def bars(ranking: list[Rated]) -> Table:
    table = Table("Layout", box=None, pad_edge=False)
    for title in ("GPUs", "Goodput", "Per GPU"):
        table.add_column(title, justify="right")
    table.add_column("")
    for layout, goodput in ranking:
        bar = Bar(ranking[0].goodput, 0, goodput, width=14, color=_colour(layout.mixed.nodes))
        figures = str(layout.gpus), rounded(goodput), rounded(goodput / layout.gpus)
        table.add_row(str(layout), *figures, bar)
    return table


def plot(ranking: list[Rated], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.3 * len(ranking)), layout="constrained")
    axes = figure.add_subplot()
    drawn = axes.barh(
        [str(rated.layout) for rated in ranking],
        [rated.goodput for rated in ranking],
        color=[f"tab:{_colour(rated.layout.mixed.nodes)}" for rated in ranking],
    )
    axes.bar_label(drawn, [rounded(rated.goodput) for rated in ranking], padding=3)
    axes.set(xlabel="Simulated goodput, requests a second")
    axes.set_xlim(0, 1.1 * ranking[0].goodput or 1)  # with room for the longest bar's label
    axes.invert_yaxis()
    figure.suptitle(title, parse_math=False, wrap=True)
    figure.savefig(path)


def rounded(rate_per_s: float) -> str:
    return f"{rate_per_s:,.0f}" if rate_per_s >= 100 else f"{rate_per_s:.3g}"


def _colour(mixed_nodes: int) -> str:
    return "green" if mixed_nodes else "blue"

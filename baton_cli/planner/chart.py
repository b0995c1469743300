"""Draws the rated layouts as a bar chart, in the terminal or into a file."""

from pathlib import Path

from rich.bar import Bar
from rich.table import Table

from baton_cli.planner.evaluator import RatedLayout


def bars(ranking: list[RatedLayout]) -> Table:
    """Returns a table with one bar for each layout. The best layout must come first."""
    table = Table("Layout", box=None, pad_edge=False)
    for title in ("GPUs", "Goodput", "Per GPU"):
        table.add_column(title, justify="right")
    table.add_column("")
    for layout, goodput in ranking:
        bar = Bar(ranking[0].goodput, 0, goodput, width=14, color=_colour(layout.mixed.nodes))
        figures = str(layout.gpus), format_rate(goodput), format_rate(goodput / layout.gpus)
        table.add_row(str(layout), *figures, bar)
    return table


def plot(ranking: list[RatedLayout], title: str, path: Path) -> None:
    """Saves the same bars as an image. It needs the `plot` extra."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.3 * len(ranking)), layout="constrained")
    axes = figure.add_subplot()
    drawn = axes.barh(
        [str(rated.layout) for rated in ranking],
        [rated.goodput for rated in ranking],
        color=[f"tab:{_colour(rated.layout.mixed.nodes)}" for rated in ranking],
    )
    axes.bar_label(drawn, [format_rate(rated.goodput) for rated in ranking], padding=3)
    axes.set(xlabel="Simulated goodput, requests a second")
    axes.set_xlim(0, 1.1 * ranking[0].goodput or 1)  # with room for the longest bar's label
    axes.invert_yaxis()
    figure.suptitle(title, parse_math=False, wrap=True)
    figure.savefig(path)


def format_rate(rate_per_s: float) -> str:
    """Formats a rate with at least three significant digits."""
    return f"{rate_per_s:,.0f}" if rate_per_s >= 100 else f"{rate_per_s:.3g}"


def _colour(mixed_nodes: int) -> str:
    return "green" if mixed_nodes else "blue"

"""Draws the rated layouts as a bar chart, in the terminal or into a file."""

from pathlib import Path

from rich.bar import Bar
from rich.table import Table

from baton_cli.planner.layouts import Layout
from baton_cli.planner.search import SearchResult


def bars(result: SearchResult) -> Table:
    """Returns a table with one bar for each layout, the best first."""
    table = Table("Layout", box=None, pad_edge=False)
    for title in ("GPUs", "Goodput", "Per GPU"):
        table.add_column(title, justify="right")
    table.add_column("")
    for layout in result.ranking():
        goodput = result.goodputs[layout]
        bar = Bar(max(result.goodputs.values()), 0, goodput, width=14, color=_colour(layout))
        figures = str(layout.gpus), format_rate(goodput), format_rate(goodput / layout.gpus)
        table.add_row(str(layout), *figures, bar)
    return table


def plot(result: SearchResult, title: str, path: Path) -> None:
    """Saves the same bars as an image. It needs the `plot` extra."""
    from matplotlib.figure import Figure

    layouts = result.ranking()
    goodputs = [result.goodputs[layout] for layout in layouts]
    colours = [f"tab:{_colour(layout)}" for layout in layouts]
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(layouts)), layout="constrained")
    axes = figure.add_subplot(xlabel="Simulated goodput, requests a second")
    drawn = axes.barh(list(map(str, layouts)), goodputs, color=colours)
    axes.bar_label(drawn, list(map(format_rate, goodputs)), padding=3)
    axes.set_xlim(0, 1.1 * goodputs[0] or 1)  # with room for the longest bar's label
    axes.invert_yaxis()
    figure.suptitle(title, parse_math=False, wrap=True)
    figure.savefig(path)


def format_rate(rate_per_s: float) -> str:
    """Formats a rate with at least three significant digits."""
    return f"{rate_per_s:,.0f}" if rate_per_s >= 100 else f"{rate_per_s:.3g}"


def _colour(layout: Layout) -> str:
    return "green" if layout.is_mixed else "blue"

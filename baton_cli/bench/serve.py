"""`baton bench serve`: loads a server, and shows how it did."""

import asyncio
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from baton.core.slo import Slo
from baton_cli.bench import load
from baton_cli.bench.outputs import check_plot, check_writable
from baton_cli.bench.settings import LoadSettings, ReportSettings, ServerSettings
from baton_cli.bench.summary import Summary, latencies_ms, summarize
from baton_cli.bench.workload import Workload

_TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "gap": "Gap between tokens",
}
_ERRORS_SHOWN = 3


def report(server: ServerSettings, settings: LoadSettings, wanted: ReportSettings) -> bool:
    """True if no request failed."""
    slo = Slo.parse(wanted.slo) if wanted.slo else None
    check_plot(wanted.plot)
    check_writable(wanted.json)
    workload = Workload(settings)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        done = partial(
            progress.advance, progress.add_task("Requests", total=len(workload.requests))
        )
        outcomes = asyncio.run(load.run(server, workload, settings.concurrency, done))

    summary = summarize(outcomes, slo)
    _show(summary)
    if wanted.json:
        results = asdict(summary) | {"outcomes": [asdict(outcome) for outcome in outcomes]}
        wanted.json.write_text(json.dumps(results))
    if wanted.plot:
        _plot(outcomes, slo or Slo(), wanted.plot)
    return not summary.errors


def _show(summary: Summary) -> None:
    table = Table("", "p50, ms", "p99, ms")
    for name, title in _TITLES.items():
        if spread := getattr(summary, name):
            table.add_row(title, f"{spread.p50_ms:,.1f}", f"{spread.p99_ms:,.1f}")
    Console().print(table)
    failed = sum(summary.errors.values())
    print(f"{summary.requests:,} requests in {summary.duration_s:,.1f} s; {failed:,} failed")
    print(
        f"Throughput: {summary.requests_per_s:,.2f} requests/s, {summary.prompt_tokens_per_s:,.0f} "
        f"prompt and {summary.output_tokens_per_s:,.0f} output tokens/s"
    )
    if summary.slo_share is not None:
        print(
            f"Goodput: {summary.goodput_per_s:,.2f} requests/s; {summary.slo_share:.1%} met --slo"
        )
    for error, count in list(summary.errors.items())[:_ERRORS_SHOWN]:
        print(f"{count:,} x {error!r}")


def _plot(outcomes: list[load.Outcome], slo: Slo, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    targets_ms = {"ttft": 1e3 * slo.ttft_s, "tpot": 1e3 * slo.tpot_s}
    for place, (name, values) in enumerate(latencies_ms(outcomes).items(), 1):
        axes = figure.add_subplot(1, len(_TITLES), place)
        axes.set(title=_TITLES[name], xlabel="ms", ylabel="Share at or below")
        axes.grid(alpha=0.3)
        if values:
            axes.ecdf(values)
        if (target_ms := targets_ms.get(name, float("inf"))) < float("inf"):
            axes.axvline(target_ms, color="tab:red", linestyle="--", label="Target")
            axes.legend(loc="lower right")
        axes.set_xlim(left=0)
    figure.savefig(path)

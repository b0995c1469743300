"""`baton bench serve`: loads a server, and shows how it did."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.slo import Slo
from baton_cli.bench import load
from baton_cli.bench.settings import LoadSettings, ReportSettings
from baton_cli.bench.summary import Summary, latencies_ms, summarize
from baton_cli.flags import ServerSettings
from baton_cli.planner.output_files import check_plot, check_writable
from baton_cli.planner.workload import Workload

_TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "gap": "Gap between tokens",
}
_ERRORS_SHOWN = 3
_LATE_S = 0.25


def report(server: ServerSettings, settings: LoadSettings, wanted: ReportSettings) -> bool:
    """True if every request was answered."""
    slo = Slo.parse(wanted.slo) if wanted.slo else None
    check_plot(wanted.plot)
    check_writable(wanted.json)
    if wanted.json and settings.trace and wanted.json.resolve() == settings.trace.resolve():
        raise BatonError(f"--json would overwrite the trace {settings.trace}")
    workload = Workload(settings)
    outcomes = _run(server, workload, settings.concurrency)
    if not outcomes:
        raise BatonError("interrupted before any request had ended")

    summary = summarize(outcomes, slo)
    notes = list(_notes(outcomes, len(workload.requests), settings))
    _show(summary)
    for note in notes:
        print(f"Note: {note}")
    if wanted.json:
        details = {"notes": notes, "outcomes": [asdict(outcome) for outcome in outcomes]}
        wanted.json.write_text(json.dumps(asdict(summary) | details))
    if wanted.plot:
        _plot(outcomes, slo or Slo(), wanted.plot)
    return len(outcomes) == len(workload.requests) and not summary.errors


def _run(server: ServerSettings, workload: Workload, concurrency: int | None) -> list[load.Outcome]:
    """After Ctrl-C, those that have ended."""
    ended, failures = list[load.Outcome](), count(1)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Requests", total=len(workload.requests))

        def done(outcome: load.Outcome) -> None:
            ended.append(outcome)
            title = f"Requests, {next(failures):,} failed" if outcome.error else None
            progress.update(task, advance=1, description=title)

        with suppress(KeyboardInterrupt):
            asyncio.run(load.run(server, workload, concurrency, done))
    return sorted(ended, key=lambda outcome: outcome.sent_s)


def _notes(outcomes: list[load.Outcome], planned: int, settings: LoadSettings) -> Iterator[str]:
    """Whatever makes the figures mean less than they seem to."""
    good = [outcome for outcome in outcomes if not outcome.error]
    if len(outcomes) < planned:
        yield f"interrupted; these are the {len(outcomes):,} of {planned:,} requests that had ended"
    late_s = max(outcome.sent_s - outcome.due_s for outcome in outcomes)
    if late_s > _LATE_S and (settings.request_rate or not settings.concurrency):
        cause = "--concurrency held them back" if settings.concurrency else "this client was busy"
        yield f"requests went out up to {late_s:,.1f} s late, which no latency includes: {cause}"
    if short := sum(o.has_usage and o.output_tokens < o.max_tokens for o in good):
        yield f"{short:,} answers were shorter than asked for; the server may lack ignore_eos"
    if uncounted := sum(not outcome.has_usage for outcome in good):
        yield f"{uncounted:,} answers came without usage, so their chunks count as tokens"
    if any("token id" in (outcome.error or "").lower() for outcome in outcomes):
        yield f"prompts are ids below --vocab-size, {settings.vocab_size:,}; set it to the model's"


def _show(summary: Summary) -> None:
    table = Table("", "p50, ms", "p99, ms")
    for name, title in _TITLES.items():
        if spread := getattr(summary, name):
            table.add_row(title, f"{spread.p50_ms:,.1f}", f"{spread.p99_ms:,.1f}")
    if table.rows:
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
    for error, times in list(summary.errors.items())[:_ERRORS_SHOWN]:
        print(f"{times:,} x {error!r}")
    if others := sum(list(summary.errors.values())[_ERRORS_SHOWN:]):
        print(f"{others:,} x other errors, which --json lists")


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

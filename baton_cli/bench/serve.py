"""`baton bench serve`: loads a server, and reports its latency, throughput and goodput."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from math import inf
from pathlib import Path
from typing import Self

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.slo import Slo
from baton_cli.bench.harness import Report, column, make_table
from baton_cli.bench.load import RequestTiming, send_workload
from baton_cli.bench.settings import ReportSettings
from baton_cli.flags import ServerSettings
from baton_cli.planner.output_files import check_plot, check_writable
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.workload import Workload

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "gap": "Gap between tokens",
}
_ERRORS_SHOWN = 3
_LATE_S = 0.25  # a request that is sent later than this earns a note


@dataclass(frozen=True)
class Percentiles:
    """The median and the 99th percentile of one latency."""

    latency: str = column("")
    p50_ms: float = column("p50, ms", "{:,.1f}")
    p99_ms: float = column("p99, ms", "{:,.1f}")

    @classmethod
    def of(cls, latency: str, values_ms: list[float]) -> Self:
        return cls(latency, *np.percentile(values_ms, [50, 99]).tolist())


@dataclass(frozen=True)
class LoadSummary:
    """The figures of one run. Rates count only answered requests, over the whole run."""

    requests: int
    errors: dict[str, int]  # each message's count, the most common first
    duration_s: float
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    ttft: Percentiles | None
    tpot: Percentiles | None
    gap: Percentiles | None  # between the chunks of a stream
    goodput_per_s: float | None  # requests that met --slo
    slo_share: float | None  # of all requests, failed ones included

    @classmethod
    def of(cls, timings: list[RequestTiming], slo: Slo | None) -> Self:
        answered = [each for each in timings if not each.error]
        duration_s = max(each.ended_s for each in timings)
        met = sum(slo.is_met(each.ttft_s, each.tpot_s) for each in answered) if slo else 0
        return cls(
            requests=len(timings),
            errors=dict(Counter(each.error for each in timings if each.error).most_common()),
            duration_s=duration_s,
            requests_per_s=len(answered) / duration_s,
            prompt_tokens_per_s=sum(each.prompt_tokens for each in answered) / duration_s,
            output_tokens_per_s=sum(each.output_tokens for each in answered) / duration_s,
            goodput_per_s=met / duration_s if slo else None,
            slo_share=met / len(timings) if slo else None,
            **{
                name: Percentiles.of(_LATENCIES[name], values) if values else None
                for name, values in _latencies_ms(timings).items()
            },
        )


def run(server: ServerSettings, load: LoadSettings, output: ReportSettings) -> Report:
    """Sends the workload, and writes the files that `output` names."""
    slo = Slo.parse(output.slo) if output.slo else None
    check_plot(output.plot)
    check_writable(output.json)
    if output.json and load.trace and output.json.resolve() == load.trace.resolve():
        raise BatonError(f"--json would overwrite the trace {load.trace}")
    workload = Workload(load)
    timings = _send_with_progress(server, workload, load.concurrency)
    if not timings:
        raise BatonError("interrupted before any request had ended")

    summary = LoadSummary.of(timings, slo)
    notes = list(caveats(timings, len(workload.requests), load))
    report = Report(
        {**vars(summary), "notes": notes, "outcomes": timings},
        [*_display(summary), *(f"Note: {note}" for note in notes)],
        succeeded=len(timings) == len(workload.requests) and not summary.errors,
    )
    if output.json:
        output.json.write_text(report.to_json())
    if output.plot:
        _plot(timings, slo or Slo(), output.plot)
    return report


def _send_with_progress(
    server: ServerSettings, workload: Workload, concurrency: int | None
) -> list[RequestTiming]:
    """Sends the workload. After Ctrl-C, returns the requests that had ended."""
    ended, failures = list[RequestTiming](), count(1)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Requests", total=len(workload.requests))

        def on_end(timing: RequestTiming) -> None:
            ended.append(timing)
            title = f"Requests, {next(failures):,} failed" if timing.error else None
            progress.update(task, advance=1, description=title)

        with suppress(KeyboardInterrupt):
            asyncio.run(send_workload(server, workload, concurrency, on_end))
    return sorted(ended, key=lambda timing: timing.sent_s)


def _latencies_ms(timings: list[RequestTiming]) -> dict[str, list[float]]:
    answered = [each for each in timings if not each.error]
    return {
        "ttft": [1e3 * each.ttft_s for each in answered],
        "tpot": [1e3 * each.tpot_s for each in answered if each.output_tokens > 1],
        "gap": [1e3 * (b - a) for each in answered for a, b in pairwise(each.chunks_s)],
    }


def caveats(timings: list[RequestTiming], planned: int, load: LoadSettings) -> Iterator[str]:
    """Yields a note for each thing that makes the figures less reliable than they look."""
    answered = [each for each in timings if not each.error]
    if len(timings) < planned:
        yield f"interrupted; these are the {len(timings):,} of {planned:,} requests that had ended"
    late_s = max(each.sent_s - each.due_s for each in timings)
    if late_s > _LATE_S and (load.request_rate or not load.concurrency):
        cause = "--concurrency held them back" if load.concurrency else "this client was busy"
        yield f"requests went out up to {late_s:,.1f} s late, which no latency includes: {cause}"
    if short := sum(each.has_usage and each.output_tokens < each.max_tokens for each in answered):
        yield f"{short:,} answers were shorter than asked for; the server may lack ignore_eos"
    if uncounted := sum(not each.has_usage for each in answered):
        yield f"{uncounted:,} answers came without usage, so their chunks count as tokens"
    if any("token id" in (each.error or "").lower() for each in timings):
        yield f"prompts are ids below --vocab-size, {load.vocab_size:,}; set it to the model's"


def _display(summary: LoadSummary) -> Iterator[Table | str]:
    yield make_table([each for each in (summary.ttft, summary.tpot, summary.gap) if each])
    failed, errors = sum(summary.errors.values()), list(summary.errors.items())
    yield f"{summary.requests:,} requests in {summary.duration_s:,.1f} s; {failed:,} failed"
    yield (
        f"Throughput: {summary.requests_per_s:,.2f} requests/s, {summary.prompt_tokens_per_s:,.0f} "
        f"prompt and {summary.output_tokens_per_s:,.0f} output tokens/s"
    )
    if summary.slo_share is not None:
        yield f"Goodput: {summary.goodput_per_s:,.2f} requests/s; {summary.slo_share:.1%} met --slo"
    yield from (f"{times:,} x {error!r}" for error, times in errors[:_ERRORS_SHOWN])
    if others := sum(times for _, times in errors[_ERRORS_SHOWN:]):
        yield f"{others:,} x other errors, which --json lists"


def _plot(timings: list[RequestTiming], slo: Slo, path: Path) -> None:
    """Draws each latency's cumulative distribution, with its target."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    targets_ms = {"ttft": 1e3 * slo.ttft_s, "tpot": 1e3 * slo.tpot_s, "gap": inf}
    for position, (name, values) in enumerate(_latencies_ms(timings).items(), 1):
        axes = figure.add_subplot(1, len(_LATENCIES), position)
        axes.set(title=_LATENCIES[name], xlabel="ms", ylabel="Share at or below")
        axes.grid(alpha=0.3)
        if values:
            axes.ecdf(values)
        if targets_ms[name] < inf:
            axes.axvline(targets_ms[name], color="tab:red", linestyle="--", label="Target")
            axes.legend(loc="lower right")
        axes.set_xlim(left=0)
    figure.savefig(path)

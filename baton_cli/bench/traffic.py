"""`baton bench traffic`: times fixed workloads on a running server, or compares two servers."""

import random
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import uvloop
from pydantic import BaseModel, ValidationError

from baton.core.errors import BatonError
from baton.core.settings import parse_list
from baton_cli.api_client import ApiClient, ApiError, base_url
from baton_cli.bench.harness import Report, Skipped, column, make_table
from baton_cli.bench.load import send_closed_loop
from baton_cli.bench.settings import TrafficSettings
from baton_cli.bench.timer import DoesNotFitError
from baton_cli.bench.traffic_workloads import (
    EXTRA_WORKLOADS,
    THROUGHPUT,
    WARM_UP,
    WORKLOADS,
    Rounds,
    Traffic,
)
from baton_cli.flags import ServerSettings
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.workload import Workload


class Results(BaseModel):
    """What was measured on one server, by workload. `--baseline-json` reads it back."""

    url: str
    model: str
    max_model_len: int | None
    runs: dict[str, list[dict[str, float]]] = {}  # each run's figures
    skipped: dict[str, str] = {}
    failed: dict[str, str] = {}

    def medians(self, name: str) -> dict[str, float]:
        runs = self.runs.get(name, [{}])
        return {key: median(run[key] for run in runs if key in run) for key in runs[0]}


class _SavedReport(BaseModel):
    server: Results


@dataclass
class _Row:
    workload: str = column("Workload")
    figure: str = column("Figure")
    server: float | None = column("Server", "{:,.2f}", if_none="-")


@dataclass
class _ComparedRow(_Row):
    baseline: float | None = column("Baseline", "{:,.2f}", if_none="-")
    speed_up: float | None = column("Speed-up", "{:.2f}", if_none="-", default=None)

    def __post_init__(self) -> None:
        if self.server and self.baseline:
            ratio = self.server / self.baseline
            self.speed_up = ratio if self.figure == THROUGHPUT else 1 / ratio


@dataclass
class _Target:
    """A running server, and its results so far."""

    server: ServerSettings
    vocab_size: int
    is_baseline: bool = False
    results: Results = field(init=False)

    async def connect(self) -> None:
        """Asks for the model and its context length, and warms the server up."""
        try:
            async with ApiClient(self.server) as client:
                model = await client.model_name()
                max_model_len = await client.max_model_len(model)
            self.server = replace(self.server, served_model_name=model)
            url = base_url(self.server.url)
            self.results = Results(url=url, model=model, max_model_len=max_model_len)
            print(f"Warming up {model} at {url}", file=sys.stderr)
            with suppress(DoesNotFitError):
                await self._send(WARM_UP, random.getrandbits(64))
        except ApiError as error:
            raise BatonError(self._explain(error)) from error

    def measure(self, name: str, seed: int) -> None:
        """Adds one run of a workload. If any run fails, the workload gets no figure."""
        results, traffic = self.results, (WORKLOADS | EXTRA_WORKLOADS)[name]
        if name in results.skipped | results.failed:
            return
        runs = results.runs.pop(name, [])
        try:
            figures = traffic.figures(uvloop.run(self._send(traffic, seed)))
        except DoesNotFitError as error:
            outcome = results.skipped[name] = str(error)
        except ApiError as error:
            outcome = results.failed[name] = self._explain(error)
        else:
            results.runs[name] = [*runs, figures]
            outcome = "; ".join(f"{key}: {value:,.2f}" for key, value in figures.items())
        print(f"{name}, run {len(runs) + 1}, {results.url}: {outcome}", file=sys.stderr)

    async def _send(self, traffic: Traffic, seed: int) -> Rounds:
        needed = max(each.prompt_tokens + each.output_tokens for each in traffic.requests)
        if (limit := self.results.max_model_len) and needed > limit:
            raise DoesNotFitError(
                f"it needs a context of {needed:,} tokens; the server's is {limit:,}"
            )
        sampling = {"temperature": 0.8, "top_p": 0.95} if traffic.is_sampled else {"temperature": 0}
        loads = (
            LoadSettings(vocab_size=self.vocab_size, seed=seed + n) for n in range(traffic.rounds)
        )
        async with ApiClient(self.server) as client:
            return [
                await send_closed_loop(
                    client, Workload(load, traffic.requests), traffic.clients, sampling
                )
                for load in loads
            ]

    def _explain(self, error: ApiError) -> str:
        if error.status == 400 and re.search("token id|vocab", str(error), re.IGNORECASE):
            return f"{error}; set --vocab-size, now {self.vocab_size:,}, to the model's"
        prefix = "baseline-" if self.is_baseline else ""
        return re.sub("check --(?=url|api-key)", f"check --{prefix}", str(error))


def run(server: ServerSettings, settings: TrafficSettings) -> Report:
    """Runs each workload on the servers in turn, with the same new prompts for both."""
    names, targets = _select(settings.workloads), [_Target(server, settings.vocab_size)]
    if settings.baseline_url and settings.baseline_json:
        raise BatonError("give --baseline-url or --baseline-json, and not both")
    baseline = _read_results(settings.baseline_json) if settings.baseline_json else None
    if url := settings.baseline_url:
        other = ServerSettings(url, settings.baseline_model_name, settings.baseline_api_key)
        targets.append(_Target(other, settings.vocab_size, is_baseline=True))
    for target in targets:
        uvloop.run(target.connect())
    results = targets[0].results
    if settings.baseline_url:
        baseline = targets[1].results
        if (baseline.url, baseline.model) == (results.url, results.model):
            raise BatonError(
                f"--url and --baseline-url are both {results.url}, so the second turn would find "
                "its prompts cached; save one result with --json, and pass it as --baseline-json"
            )
    for name in names:
        for index in range(settings.runs):
            seed = random.getrandbits(64)
            for target in reversed(targets) if index % 2 else targets:
                target.measure(name, seed)
    report = _report(names, results, baseline)
    return replace(report, succeeded=not any(target.results.failed for target in targets))


def _select(text: str | None) -> list[str]:
    """Returns the workloads that --workloads names, whole or by their first words."""
    names, known = list[str](), WORKLOADS | EXTRA_WORKLOADS
    for word in parse_list(text):
        if not (found := [name for name in known if f"{name}-".startswith(f"{word}-")]):
            raise BatonError(f"--workloads has {word!r}; choose from {', '.join(known)}")
        names += found
    return list(dict.fromkeys(names or WORKLOADS))


def _read_results(path: Path) -> Results:
    try:
        return _SavedReport.model_validate_json(path.read_bytes()).server
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise BatonError(f"{path} is not the output of baton bench traffic --json") from error


def _report(names: list[str], server: Results, baseline: Results | None) -> Report:
    sides = {"server": server} | ({"baseline": baseline} if baseline else {})
    rows, missing = list[_Row](), list[Skipped]()
    for name in names:
        ours, theirs = server.medians(name), baseline.medians(name) if baseline else {}
        for figure in ours | theirs:
            cells = name, figure, ours.get(figure)
            rows.append(_ComparedRow(*cells, theirs.get(figure)) if baseline else _Row(*cells))
        for side, results in sides.items():
            if name in results.failed:
                missing.append(Skipped(f"{name}, {side}", f"Failed: {results.failed[name]}"))
            elif name not in results.runs:
                missing.append(
                    Skipped(f"{name}, {side}", results.skipped.get(name, "it was not run"))
                )
    titles = [f"{side.title()}: {each.model} at {each.url}" for side, each in sides.items()]
    caption = "A speed-up above 1 means that the server is faster." if baseline else ""
    data = {side: results.model_dump() for side, results in sides.items()} | {"rows": rows}
    return Report(data, [*titles, make_table(rows, caption=caption), make_table(missing)])

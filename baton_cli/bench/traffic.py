"""`baton bench traffic`: times fixed workloads on a running server, or compares two servers."""

import json
import random
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Annotated

import uvloop
from pydantic import BaseModel, Field

from baton.core.errors import BatonError
from baton.core.settings import parse_list
from baton_cli.api_client import ApiClient, ApiError, base_url
from baton_cli.bench import traffic_workloads as workloads
from baton_cli.bench.harness import Report, Skipped, column, make_table
from baton_cli.bench.load import send_closed_loop
from baton_cli.bench.settings import TrafficSettings
from baton_cli.bench.timer import DoesNotFitError
from baton_cli.flags import ServerSettings
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.workload import Workload

_Run = Annotated[dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]], Field(min_length=1)]


class Results(BaseModel):
    """What was measured on one server, by workload. `--baseline-json` reads it back."""

    url: str
    model: str
    max_model_len: int | None
    runs: dict[str, Annotated[list[_Run], Field(min_length=1)]] = {}  # each run's figures
    skipped: dict[str, str] = {}
    failed: dict[str, str] = {}

    def medians(self, name: str) -> dict[str, float]:
        runs = self.runs.get(name, [{}])
        return {key: median(run[key] for run in runs if key in run) for key in runs[0]}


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
            self.speed_up = ratio if self.figure == workloads.THROUGHPUT else 1 / ratio


@dataclass
class _Target:
    """A running server, and its results so far."""

    server: ServerSettings
    load: LoadSettings  # of which only the size of the vocabulary counts
    is_baseline: bool = False
    results: Results = field(init=False)

    async def connect(self) -> None:
        """Asks for the model and its context length."""
        async with self._client() as client:
            model, url = await client.model_name(), base_url(self.server.url)
            max_model_len = await client.max_model_len(model)
        self.server = replace(self.server, served_model_name=model)
        self.results = Results(url=url, model=model, max_model_len=max_model_len)

    def measure(self, name: str, seed: int) -> None:
        """Adds one run of a workload. If any run fails, the workload gets no figure."""
        results, traffic = self.results, (workloads.DEFAULT | workloads.EXTRA)[name]
        if name in results.skipped | results.failed:
            return
        runs = results.runs.pop(name, [])
        try:
            figures = traffic.figures(uvloop.run(self.send(traffic, seed)))
        except DoesNotFitError as error:
            outcome = results.skipped[name] = str(error)
        except ApiError as error:
            outcome = results.failed[name] = str(error)
        else:
            results.runs[name] = [*runs, figures]
            outcome = "; ".join(f"{key}: {value:,.2f}" for key, value in figures.items())
        print(f"{name}, run {len(runs) + 1}, {results.url}: {outcome}", file=sys.stderr)

    async def send(self, traffic: workloads.Traffic, seed: int) -> workloads.Rounds:
        needed = max(each.prompt_tokens + each.output_tokens for each in traffic.requests)
        if (limit := self.results.max_model_len) and needed > limit:
            raise DoesNotFitError(f"it needs {needed:,} tokens; the server's context is {limit:,}")
        sampling = {"temperature": 0.8, "top_p": 0.95} if traffic.is_sampled else {"temperature": 0}
        loads = (replace(self.load, seed=seed + n) for n in range(traffic.rounds))
        rounds = (Workload(load, traffic.requests) for load in loads)
        async with self._client() as client:
            clients, side = traffic.clients, traffic.image_side
            return [await send_closed_loop(client, r, clients, sampling, side) for r in rounds]

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[ApiClient]:
        """Gives a client whose errors name this server's flags."""
        try:
            async with ApiClient(self.server) as client:
                yield client
        except ApiError as error:
            prefix = "baseline-" if self.is_baseline else ""
            text = re.sub("check --(?=url|api-key)", f"check --{prefix}", str(error))
            if error.status == 400 and re.search("token id|vocab", text, re.IGNORECASE):
                text += f"; set --vocab-size, now {self.load.vocab_size:,}, to the model's"
            raise ApiError(text) from error


def run(server: ServerSettings, settings: TrafficSettings) -> Report:
    """Runs each workload on the servers in turn, with the same new prompts for both."""
    names, load = _select(settings.workloads), LoadSettings(vocab_size=settings.vocab_size)
    targets = [_Target(server, load)]
    url, others = settings.baseline_url, (settings.baseline_model_name, settings.baseline_api_key)
    if url is not None or any(others):
        if not url or settings.baseline_json:
            raise BatonError("give a baseline a --baseline-url or a --baseline-json, and not both")
        targets.append(_Target(ServerSettings(url, *others), load, is_baseline=True))
    baseline = _read_results(settings.baseline_json) if settings.baseline_json else None
    for target in targets:
        uvloop.run(target.connect())
    if targets[1:]:
        baseline = targets[1].results
        with suppress(DoesNotFitError):
            uvloop.run(_require_two_caches(*targets))
    for target in targets:
        print(f"Warming up {target.results.model} at {target.results.url}", file=sys.stderr)
        with suppress(DoesNotFitError):
            uvloop.run(target.send(workloads.WARM_UP, random.getrandbits(64)))
    for name in names:
        for index in range(settings.runs):
            seed = random.getrandbits(64)
            for target in reversed(targets) if index % 2 else targets:
                target.measure(name, seed)
    report = _report(names, targets[0].results, baseline)
    return replace(report, succeeded=not any(target.results.failed for target in targets))


async def _require_two_caches(server: _Target, baseline: _Target) -> None:
    """Raises if the baseline caches more of a prompt that the server has seen than of a new one."""
    seed, probe = random.getrandbits(64), workloads.first_token(1, 300, repeats=0)
    turns = (baseline, seed + 1), (server, seed), (baseline, seed)
    new, _, seen = [(await target.send(probe, each))[0][0].cached_tokens for target, each in turns]
    ours, theirs = server.results, baseline.results
    if seen > new or (ours.url, ours.model) == (theirs.url, theirs.model):
        raise BatonError(
            f"{ours.url} and {theirs.url} lead to one cache, so the second turn would find its "
            "prompts cached; save one result with --json, and pass it as --baseline-json"
        )


def _select(text: str | None) -> list[str]:
    """Returns the workloads that --workloads names, whole or by their first words."""
    names, known = list[str](), workloads.DEFAULT | workloads.EXTRA
    for word in parse_list(text):
        if not (found := [name for name in known if f"{name}-".startswith(f"{word}-")]):
            raise BatonError(f"--workloads has {word!r}; choose from {', '.join(known)}")
        names += found
    return list(dict.fromkeys(names or workloads.DEFAULT))


def _read_results(path: Path) -> Results:
    try:
        return Results.model_validate(json.loads(path.read_bytes())["server"])
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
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
            if name not in results.runs:
                error, skip = results.failed.get(name), results.skipped.get(name, "it was not run")
                missing.append(Skipped(f"{name}, {side}", f"Failed: {error}" if error else skip))
    titles = [f"{side.title()}: {each.model} at {each.url}" for side, each in sides.items()]
    caption = "A speed-up above 1 means that the server is faster." if baseline else ""
    data = {side: results.model_dump() for side, results in sides.items()} | {"rows": rows}
    return Report(data, [*titles, make_table(rows, caption=caption), make_table(missing)])

"""Runs the search for `baton plan`, and says what it found."""

import json
import signal
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import active_children, get_context, parent_process
from os import _exit
from threading import Thread

import psutil
import yaml
from rich.console import Console
from rich.progress import Progress

from baton_cli.planner import chart
from baton_cli.planner.bounds import Bounds
from baton_cli.planner.deployment import helm_values, serve_command
from baton_cli.planner.question import Question
from baton_cli.planner.search import Findings, search
from baton_cli.planner.simulation.goodput import MOST_MISSED, RUNG
from baton_cli.planner.trials import ROUGH_RUNGS, Rated, Trials

_MOST_WORKERS = 5  # the search has no more to do at once


def report(question: Question, as_json: bool) -> None:
    trace, slo, shapes = question.trace, question.slo, question.shapes
    bounds = {ranks: Bounds.of(shape, trace, slo) for ranks, shape in shapes.items()}
    findings = _search(question, Trials(trace, slo, shapes, bounds))
    title = (
        f"Simulated: {question.model} on {question.gpus:,} x {question.hardware.device_name}, "
        f"{question.wanted.slo}"
    )
    verdict = _verdict(question, findings) if findings.best() else _obstacle(question, bounds)
    if question.wanted.plot:
        chart.plot(findings.ranking(), f"{title}\n{verdict}", question.wanted.plot)
    if as_json:
        _print_json(question, findings, verdict)
    else:
        print(title, end="\n\n")
        _print_text(question, findings, verdict)


def _search(question: Question, trials: Trials) -> Findings:
    console, cores = Console(stderr=True), min(psutil.cpu_count() or 1, _MOST_WORKERS)
    with (
        ProcessPoolExecutor(cores, get_context("spawn"), _follow_parent) as workers,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("Simulating layouts", total=None)
        try:
            return search(
                trials,
                question.gpus,
                workers,
                question.wanted.confirm,
                lambda done, total: progress.update(task, completed=done, total=total),
            )
        except BaseException:
            for worker in active_children():  # or the pool would wait for their tasks
                worker.terminate()
            raise


def _follow_parent() -> None:
    """Ctrl-C is for the parent to handle, and a worker ends with it however it ends."""

    def wait() -> None:
        if parent := parent_process():
            parent.join()
            _exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=wait, daemon=True).start()


def _verdict(question: Question, findings: Findings) -> str:
    split, mixed = findings.best(is_mixed=False), findings.best(is_mixed=True)
    if not split:
        has_splits = question.gpus >= 2 * min(question.shapes)
        reason = "no split meets the targets" if has_splits else "there is room for only one node"
        return f"Do not disaggregate: {reason}."
    if not mixed:
        return "Disaggregate: no layout of mixed nodes meets the targets."
    ratio = max(split.goodput, mixed.goodput) / min(split.goodput, mixed.goodput)
    if ratio < RUNG**1.5:
        return (
            "Disaggregating makes no difference that the search can tell; mixed nodes are simpler."
        )
    if split.goodput > mixed.goodput:
        return f"Disaggregate: the best split has {ratio:.2f} times the goodput of mixed nodes."
    return f"Do not disaggregate: mixed nodes have {ratio:.2f} times the best split's goodput."


def _obstacle(question: Question, bounds: dict[int, Bounds]) -> str:
    ttft_s = min(each.least_ttft_s for each in bounds.values())
    tpot_s = min(each.least_tpot_s for each in bounds.values())
    alone = "even alone on a node, a tenth of the requests would"
    if (share := min(each.too_long_share for each in bounds.values())) > MOST_MISSED:
        longest = max(shape.max_model_len for shape in question.shapes.values())
        reason = (
            f"{share:.0%} of the requests have more than the {longest:,} tokens that a node takes"
        )
    elif ttft_s > question.slo.ttft_s:
        reason = f"{alone} wait {1e3 * ttft_s:,.0f} ms or more for a first token"
    elif tpot_s > question.slo.tpot_s:
        reason = f"{alone} take {1e3 * tpot_s:,.1f} ms or more for each token"
    else:
        reason = "over a tenth of the requests miss them even when the nodes are mostly idle"
    return f"Nothing meets the targets: {reason}."


def _print_json(question: Question, findings: Findings, verdict: str) -> None:
    def described(rated: Rated | None) -> dict[str, object] | None:
        if not rated:
            return None
        layout, goodput = rated
        return {
            **{f"{role}_gpus": pool.gpus for role, pool in layout.all_pools.items()},
            "sized_steps": layout.is_sized,
            "goodput": goodput,
            "goodput_per_gpu": goodput / layout.gpus,
            "confirmed_goodput": findings.confirmed.get(layout),
            "helm_values": helm_values(question, layout),
            "command": serve_command(question, layout),
        }

    results = {
        "simulated": True,
        "verdict": verdict,
        "best": described(findings.best()),
        "best_disaggregated": described(findings.best(is_mixed=False)),
        "best_mixed": described(findings.best(is_mixed=True)),
        "alternatives": [described(rated) for rated in findings.ranking()],
        "pool_tokens": {ranks: shape.pool_tokens for ranks, shape in question.shapes.items()},
    }
    print(json.dumps(results))


def _print_text(question: Question, findings: Findings, verdict: str) -> None:
    if not (best := findings.best()):
        print(verdict)
        return
    layout, goodput = best
    Console().print(chart.bars(findings.ranking()))
    print("\nGoodput is in requests a second, and TP is a node's tensor-parallel size.")
    print(
        f"The best of each kind is rated to {RUNG - 1:.0%}, "
        f"and others to {RUNG**ROUGH_RUNGS - 1:.0%}."
    )
    if others := findings.splits - sum(not each.mixed.nodes for each in findings.goodputs):
        print(f"The search ruled out {others:,} more splits.")
    if any(pool.ranks > 1 for each in findings.goodputs for pool in each.pools.values()):
        print("The cost of tensor parallelism is from published NVLink figures, not measured.")
    longest = min(question.shapes[pool.ranks].max_model_len for pool in layout.pools.values())
    if too_long := sum(r.prompt_tokens + r.output_tokens > longest for r in question.trace):
        print(f"{too_long:,} requests have more than {longest:,} tokens, and count as misses.")
    for each, confirmed in findings.confirmed.items():
        print(f"With the real router and scheduler, {each} has {chart.rounded(confirmed)}.")
    print(
        f"\nBest: {layout}\n"
        f"Goodput: {chart.rounded(goodput)} requests/s, "
        f"{chart.rounded(goodput / layout.gpus)} per GPU\n{verdict}"
    )
    values = yaml.safe_dump(helm_values(question, layout), sort_keys=False)
    print(f"\n# Helm values\n{values}", end="")
    if command := serve_command(question, layout):
        print(f"\n# On one host\n{command}")

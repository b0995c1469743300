"""Turns a layout into Helm values and a `baton serve` command."""

import shlex
from dataclasses import fields, replace
from math import inf
from pathlib import Path

from baton.core.node import NodeRole
from baton.core.settings import Device
from baton_cli.planner.layouts import Layout
from baton_cli.planner.problem import PlanningProblem


def helm_values(problem: PlanningProblem, layout: Layout) -> dict[str, object]:
    """Returns the Helm chart's values that deploy the layout."""
    values: dict[str, object] = {}
    if not Path(problem.model).expanduser().exists():  # a folder has another path in a pod
        values["model"] = {"name": problem.model}
    if problem.hardware.device is Device.CPU:
        values["device"] = Device.CPU.value
    if layout.has_sized_steps:
        targets_s = {"ttft": problem.slo.ttft_s, "tpot": problem.slo.tpot_s}
        values["slo"] = {name: _duration(s) for name, s in targets_s.items() if s < inf}
    if flags := _flags(problem.checkpoint):
        values["args"] = flags
    if flags := _flags(problem.engine):
        values["nodes"] = {"args": flags}
    for role, (nodes, ranks) in layout.all_pools.items():
        values[role.value] = {"replicas": nodes} | ({"tensorParallelSize": ranks} if nodes else {})
    return values


def serve_command(problem: PlanningProblem, layout: Layout) -> str | None:
    """Returns the command that runs the layout, or None if it needs more than one host."""
    if layout.gpus > problem.settings.gpus_per_host:
        return None
    words = ["baton", "serve", problem.model]
    for role, (nodes, ranks) in layout.pools.items():
        size = (
            "--tensor-parallel-size" if role is NodeRole.MIXED else f"--{role}-tensor-parallel-size"
        )
        words += [f"--{role}", str(nodes), *([size, str(ranks)] if ranks > 1 else [])]
    engine = replace(problem.engine, slo=problem.slo if layout.has_sized_steps else None)
    return shlex.join(words + _flags(problem.checkpoint) + _flags(engine))


def _duration(time_s: float) -> str:
    return f"{1e3 * time_s:f}".rstrip("0").removesuffix(".") + "ms"


def _flags(settings: object) -> list[str]:
    """Returns the flags for the fields of a settings dataclass that differ from their defaults."""
    words = []
    for field in fields(settings):  # type: ignore[arg-type]
        name, value = field.name.replace("_", "-"), getattr(settings, field.name)
        if value != field.default:
            switch = f"--{name}" if value else f"--no-{name}"
            words += [switch] if isinstance(value, bool) else [f"--{name}", str(value)]
    return words

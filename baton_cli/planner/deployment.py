"""How to run a layout: the Helm chart's values, and the `baton serve` command."""

import shlex
from dataclasses import fields, replace
from math import inf
from pathlib import Path

from baton.core.node import NodeRole
from baton.core.settings import Device
from baton_cli.planner.layouts import Layout
from baton_cli.planner.question import Question


def helm_values(question: Question, layout: Layout) -> dict[str, object]:
    values: dict[str, object] = {}
    if not Path(question.model).expanduser().exists():  # a folder has another path in a pod
        values["model"] = {"name": question.model}
    if question.hardware.device is Device.CPU:
        values["device"] = Device.CPU.value
    if layout.is_sized:
        targets_s = {"ttft": question.slo.ttft_s, "tpot": question.slo.tpot_s}
        values["slo"] = {name: _duration(s) for name, s in targets_s.items() if s < inf}
    if flags := _flags(question.checkpoint):
        values["args"] = flags
    if flags := _flags(question.engine):
        values["nodes"] = {"args": flags}
    for role, (nodes, ranks) in layout.all_pools.items():
        values[role.value] = {"replicas": nodes} | ({"tensorParallelSize": ranks} if nodes else {})
    return values


def serve_command(question: Question, layout: Layout) -> str | None:
    """If the layout fits one host."""
    if layout.gpus > question.wanted.gpus_per_host:
        return None
    words = ["baton", "serve", question.model]
    for role, (nodes, ranks) in layout.pools.items():
        size = (
            "--tensor-parallel-size" if role is NodeRole.MIXED else f"--{role}-tensor-parallel-size"
        )
        words += [f"--{role}", str(nodes), *([size, str(ranks)] if ranks > 1 else [])]
    engine = replace(question.engine, slo=question.slo if layout.is_sized else None)
    return shlex.join(words + _flags(question.checkpoint) + _flags(engine))


def _duration(time_s: float) -> str:
    return f"{1e3 * time_s:f}".rstrip("0").removesuffix(".") + "ms"


def _flags(settings: object) -> list[str]:
    """Those that the plan was given."""
    words = []
    for field in fields(settings):  # type: ignore[arg-type]
        name, value = field.name.replace("_", "-"), getattr(settings, field.name)
        if value != field.default:
            switch = f"--{name}" if value else f"--no-{name}"
            words += [switch] if isinstance(value, bool) else [f"--{name}", str(value)]
    return words

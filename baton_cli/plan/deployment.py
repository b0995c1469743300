"""How to run a layout: the Helm chart's values, and the `baton serve` command."""

import shlex
from dataclasses import fields

from baton.core.node import NodeRole
from baton_cli.plan.layouts import Layout
from baton_cli.plan.question import Question


def helm_values(question: Question, layout: Layout) -> dict[str, object]:
    values: dict[str, object] = {}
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
    return shlex.join(words + _flags(question.checkpoint) + _flags(question.engine))


def _flags(settings: object) -> list[str]:
    """Those that the plan was given."""
    words = []
    for field in fields(settings):  # type: ignore[arg-type]
        name, value = field.name.replace("_", "-"), getattr(settings, field.name)
        if value != field.default:
            switch = f"--{name}" if value else f"--no-{name}"
            words += [switch] if isinstance(value, bool) else [f"--{name}", str(value)]
    return words

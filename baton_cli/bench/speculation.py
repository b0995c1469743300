"""`baton bench speculation`: what drafts gain where they hit, and cost where they do not."""

import asyncio
import json
import statistics
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from baton.core.settings import TopologySettings
from baton.core.speculation import SpeculativeConfig
from baton.telemetry import logs
from baton_cli.bench.timer import Sampling, timing
from baton_cli.launch import launcher
from baton_cli.launch.device_assignment import assign_topology

DEFAULT_CONFIG = SpeculativeConfig(method="ngram")
TOKENS = 96
ROUNDS = 9  # after one to warm up
_TEXT = (
    "In a relay race, each member of a team runs one part of the course and then hands a baton to "
    "the next. The exchange must happen inside a marked zone, and a team that drops the baton "
    "loses far more time than any runner could win back. Good teams therefore practise the "
    "hand-off more than the running itself. The outgoing runner starts early, never looks back, "
    "and trusts that the baton will arrive in an open hand just as both reach full speed."
)
WORKS = {
    "repeat": (f"Repeat this text exactly, word for word:\n\n{_TEXT}", Sampling()),
    "never_hits": ("Say something.", Sampling(temperature=5.0)),
}


async def _measure(plan: launcher.LaunchPlan) -> dict[str, tuple[float, float]]:
    """Seconds for a whole answer, without drafts and with them. Two mixed nodes take turns."""
    config = plan.serve_config.engine.speculative_config or DEFAULT_CONFIG
    slots = assign_topology(TopologySettings(mixed=2), plan.device_info, plan.engine)
    engines = [replace(plan.engine, speculative_config=each) for each in (None, config)]
    plain, drafting = (
        replace(plan, assignments=[slot], serve_config=replace(plan.serve_config, engine=engine))
        for slot, engine in zip(slots, engines, strict=True)
    )
    results = {}
    async with timing(plain) as slow, timing(drafting) as quick:
        for name, (question, sampling) in WORKS.items():
            rounds = [
                [await watch.chat_s(question, TOKENS, sampling) for watch in (slow, quick)]
                for _ in range(ROUNDS + 1)
            ]
            plain_s, drafting_s = map(statistics.median, zip(*rounds[1:], strict=True))
            results[name] = plain_s, drafting_s
    return results


def report(order: launcher.ServeConfig, as_json: bool) -> None:
    logs.configure("bench")
    results = asyncio.run(_measure(launcher.prepare(order)))
    if as_json:
        print(json.dumps({k: {"plain_s": a, "drafting_s": b} for k, (a, b) in results.items()}))
        return
    table = Table("Work", "Without drafts", "With them", "Speed-up")
    for name, (plain_s, drafting_s) in results.items():
        times = f"{plain_s:.3f} s", f"{drafting_s:.3f} s"
        table.add_row(name.replace("_", " "), *times, f"{plain_s / drafting_s:.2f}")
    Console().print(table)

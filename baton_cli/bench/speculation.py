"""`baton bench speculation`: what drafts gain where they hit, and cost where they do not."""

import asyncio
import json
import time
from dataclasses import replace
from statistics import median

from baton.core.speculation import SpeculativeConfig
from baton_cli.api_client import CHAT_COMPLETIONS, ApiClient
from baton_cli.bench.harness import (
    Report,
    make_table,
    running_cluster,
    with_engine,
    with_mixed_nodes,
)
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

_TEXT = (
    "In a relay race, each member of a team runs one part of the course and then hands a baton to "
    "the next. The exchange must happen inside a marked zone, and a team that drops the baton "
    "loses far more time than any runner could win back. Good teams therefore practise the "
    "hand-off more than the running itself. The outgoing runner starts early, never looks back, "
    "and trusts that the baton will arrive in an open hand just as both reach full speed."
)
_WORKLOADS = {  # the question, and the temperature
    "repeat": (f"Repeat this text exactly, word for word:\n\n{_TEXT}", 0.0),
    "never_hits": ("Say something.", 5.0),
}
OUTPUT_TOKENS = 96
_ROUNDS = 9  # after one to warm up


def run(config: ServeConfig) -> Report:
    times_s = asyncio.run(_measure(launcher.prepare(config)))
    data = {name: {"plain_s": a, "drafting_s": b} for name, (a, b) in times_s.items()}
    rows = [
        (
            name.replace("_", " "),
            f"{plain_s:.3f} s",
            f"{drafting_s:.3f} s",
            f"{plain_s / drafting_s:.2f}",
        )
        for name, (plain_s, drafting_s) in times_s.items()
    ]
    return Report(data, [make_table(("Work", "Without drafts", "With them", "Speed-up"), rows)])


async def _measure(plan: LaunchPlan) -> dict[str, list[float]]:
    """Returns each workload's median seconds without drafts and with them, on two nodes in turn."""
    drafter = plan.engine.speculative_config or SpeculativeConfig.parse('{"method": "ngram"}')
    plain, drafting = (
        with_engine(
            replace(plan, assignments=[node]), replace(plan.engine, speculative_config=each)
        )
        for node, each in zip(with_mixed_nodes(plan, 2).assignments, (None, drafter), strict=True)
    )
    times_s = {}
    async with running_cluster(plain) as first, running_cluster(drafting) as second:
        for name, work in _WORKLOADS.items():
            rounds = [
                [await _time_answer_s(cluster.client, *work) for cluster in (first, second)]
                for _ in range(1 + _ROUNDS)
            ]
            times_s[name] = [median(side) for side in zip(*rounds[1:], strict=True)]
    return times_s


async def _time_answer_s(client: ApiClient, question: str, temperature: float) -> float:
    fields = {"messages": [{"role": "user", "content": question}], "max_tokens": OUTPUT_TOKENS}
    fields |= {"temperature": temperature, "top_p": 1.0, "ignore_eos": True, "stream": True}
    started_s = time.perf_counter()
    stream = await client.record(CHAT_COMPLETIONS, json.dumps(fields).encode())
    time_s = time.perf_counter() - started_s
    stream.raw_events()  # raises if the answer failed
    return time_s

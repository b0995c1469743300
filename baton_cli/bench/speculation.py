"""`baton bench speculation`: what drafts gain where they hit, and cost where they do not."""

import asyncio
import json
import time
from dataclasses import dataclass, replace
from statistics import median

from baton.core.speculation import SpeculativeConfig
from baton_cli.api_client import CHAT_COMPLETIONS, ApiClient
from baton_cli.bench.harness import Report, column, running_cluster, with_mixed_nodes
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
    "never hits": ("Say something.", 5.0),
}
OUTPUT_TOKENS = 96
_ROUNDS = 9  # after one to warm up


@dataclass(frozen=True)
class _Row:
    """One workload's median times for a whole answer."""

    work: str = column("Work")
    plain_s: float = column("Without drafts", "{:.3f} s")
    drafting_s: float = column("With them", "{:.3f} s")
    speed_up: float = column("Speed-up", "{:.2f}")


def run(config: ServeConfig) -> Report:
    plan = launcher.prepare(config)
    return Report.of_rows(launcher.describe(plan), asyncio.run(_measure(plan)))


async def _measure(plan: LaunchPlan) -> list[_Row]:
    """Times each workload on two nodes in turn, one without drafts and one with them."""
    drafter = plan.engine.speculative_config or SpeculativeConfig.parse('{"method": "ngram"}')
    first, second = (replace(plan, assignments=[n]) for n in with_mixed_nodes(plan, 2).assignments)
    rows = []
    async with (
        running_cluster(first, speculative_config=None) as plain,
        running_cluster(second, speculative_config=drafter) as drafting,
    ):
        for name, work in _WORKLOADS.items():
            rounds = [
                [await _time_answer_s(cluster.client, *work) for cluster in (plain, drafting)]
                for _ in range(1 + _ROUNDS)
            ]
            plain_s, drafting_s = map(median, zip(*rounds[1:], strict=True))
            rows.append(_Row(name, plain_s, drafting_s, plain_s / drafting_s))
    return rows


async def _time_answer_s(client: ApiClient, question: str, temperature: float) -> float:
    fields = {"messages": [{"role": "user", "content": question}], "max_tokens": OUTPUT_TOKENS}
    fields |= {"temperature": temperature, "top_p": 1.0, "ignore_eos": True, "stream": True}
    started_s = time.perf_counter()
    stream = await client.record(CHAT_COMPLETIONS, json.dumps(fields).encode())
    time_s = time.perf_counter() - started_s
    stream.raw_events()  # raises if the answer failed
    return time_s

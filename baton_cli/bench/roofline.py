"""`baton bench roofline`: how close a cluster comes to what its device allows."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

from rich.console import Console
from rich.table import Table

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import TopologySettings
from baton.telemetry import logs
from baton_cli import launcher
from baton_cli.children.pipes import ask
from baton_cli.children.specs import Costs, ProbeSpec
from baton_cli.layout import lay_out

DECODE_PROMPT, DECODE_TOKENS = 1024, 256
PREFILL_PROMPT = 8192
RUNS = 5  # after one to warm up


@dataclass(frozen=True)
class Row:
    work: str
    measured_ms: float
    floor_ms: float

    @property
    def share(self) -> float:
        return self.floor_ms / self.measured_ms


class _Client:
    def __init__(self, url: str, vocab_size: int, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=600)
        self._vocab = range(vocab_size)
        self._random = random.Random(0)

    def token_times_s(self, prompt_tokens: int, max_tokens: int) -> list[float]:
        """When each token of the answer to a new prompt came, counted from the sending."""
        request = {
            "prompt": self._random.choices(self._vocab, k=prompt_tokens),
            "max_tokens": max_tokens,
            "temperature": 0,
            **dict.fromkeys(("ignore_eos", "return_token_ids", "stream"), True),
        }
        body = json.dumps(request).encode()
        started_s = time.perf_counter()
        self._connection.request("POST", "/v1/completions", body)
        times_s: list[float] = []
        with self._connection.getresponse() as response:
            for line in response:
                elapsed_s = time.perf_counter() - started_s
                if b'"error"' in line and b'"choices"' not in line:
                    raise BatonError(f"a request failed: {line.decode()}")
                if line.startswith(b"data: {"):
                    times_s += [elapsed_s] * len(json.loads(line[6:])["choices"][0]["token_ids"])
        return times_s


def report(order: launcher.Order, as_json: bool) -> None:
    logs.configure("bench")
    plan = launcher.prepare(order)
    costs = asyncio.run(ask("costs", ProbeSpec(plan.config, plan.engine, order.transfer), Costs))
    rows = asyncio.run(_measure(plan, costs, (_decode, _prefill)))
    hand_off = None
    if any(slot.role is NodeRole.PREFILL for slot in plan.slots):
        slots = lay_out(TopologySettings(mixed=1), plan.survey, order.engine.gpu_memory_utilization)
        [alone] = asyncio.run(_measure(replace(plan, slots=slots), costs, (_prefill,)))
        hand_off = {"mixed_ms": alone.measured_ms, "ratio": rows[1].measured_ms / alone.measured_ms}
    if as_json:
        shares = [asdict(row) | {"share": row.share} for row in rows]
        results = {"rows": shares, "hand_off": hand_off}
        print(json.dumps({"cluster": launcher.describe(plan), **asdict(costs), **results}))
        return
    ceilings = f"{costs.read_bytes_per_s / 1e9:,.0f} GB/s, {costs.flops_per_s / 1e12:,.3g} TFLOP/s"
    table = Table("Work", "Measured", "Floor", "Floor / measured", title=launcher.describe(plan))
    table.caption = f"Ceilings: {ceilings}"
    for row in rows:
        times = (f"{ms:,.2f} ms" for ms in (row.measured_ms, row.floor_ms))
        table.add_row(row.work, *times, f"{row.share:.2f}")
    Console().print(table)
    if hand_off:
        print(
            "That prefill takes {ratio:.3f} of one mixed node's {mixed_ms:,.2f} ms.".format_map(
                hand_off
            )
        )


async def _measure(
    plan: launcher.Plan, costs: Costs, works: Iterable[Callable[[_Client, Costs], Row]]
) -> list[Row]:
    with launcher.listen(plan.order.router) as listener:
        url = launcher.url_of(listener)
        async with launcher.launch(plan, listener) as cluster:
            client = _Client(url, plan.config.vocab_size, cluster.max_model_len)
            return [await asyncio.to_thread(work, client, costs) for work in works]


def _decode(client: _Client, costs: Costs) -> Row:
    runs = [client.token_times_s(DECODE_PROMPT, DECODE_TOKENS) for _ in range(RUNS + 1)][1:]
    step_s = statistics.median((times[-1] - times[0]) / (DECODE_TOKENS - 1) for times in runs)
    mean_context = DECODE_PROMPT + DECODE_TOKENS / 2
    read_bytes = costs.step_weight_bytes + mean_context * costs.kv_bytes_per_token
    work = f"Decode, batch 1, after {DECODE_PROMPT:,} tokens"
    return Row(work, step_s * 1e3, read_bytes / costs.read_bytes_per_s * 1e3)


def _prefill(client: _Client, costs: Costs) -> Row:
    tokens = min(PREFILL_PROMPT, client.max_model_len - 1)
    runs = [client.token_times_s(tokens, 1) for _ in range(RUNS + 1)][1:]
    attention = costs.attention_flops_per_pair * tokens * (tokens + 1) / 2
    flops = costs.layer_flops_per_token * tokens + costs.head_flops + attention
    first_token_s = statistics.median(times[0] for times in runs)
    return Row(f"Prefill, {tokens:,} tokens", first_token_s * 1e3, flops / costs.flops_per_s * 1e3)

"""`baton bench cache`: what each tier of the prefix cache saves, and what fp8 KV gains."""

import asyncio
import json
import time
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from baton.core.errors import BatonError
from baton.core.settings import Device, KVCacheDType, TopologySettings
from baton.core.units import GIB
from baton_cli.api_client import COMPLETIONS
from baton_cli.bench.floors import LONG_PROMPT_TOKENS
from baton_cli.bench.harness import Report, Skipped, column, running_cluster, with_mixed_nodes
from baton_cli.bench.timer import ClusterTimer, Decode, DoesNotFitError
from baton_cli.launch import launcher
from baton_cli.launch.launcher import LaunchPlan, ServeConfig

TIERS = "cold", "device", "host"  # where a prompt's KV is found
_DECODE = {Device.CUDA: Decode(64, 4096), Device.CPU: Decode(8, 512)}
_WARM_UP_RUNS, _TIMED_RUNS = 2, 9  # after the warm-up, both tiers are full
_PROMPTS_PER_TIER = 4  # that the device pool holds, and so does the host tier


@dataclass(frozen=True)
class _Row:
    """One workload's time with one source or dtype of KV."""

    work: str = column("Work")
    kv: str = column("KV")
    measured_ms: float = column("Measured", "{:,.2f} ms")
    speed_up: float = column("Speed-up", "{:.2f}")  # over the workload's first row


def run(config: ServeConfig) -> Report:
    plan = launcher.prepare(replace(config, topology=TopologySettings()))
    mixed, info = with_mixed_nodes(plan), plan.device_info
    max_model_len = plan.engine.max_model_len or plan.config.max_positions
    length, decode = min(LONG_PROMPT_TOKENS[info.device], max_model_len - 1), _DECODE[info.device]
    workloads = {
        f"First token, {length:,} tokens": partial(_first_tokens_ms, plan, length),
        f"First token, {length:,} tokens, mixed node": partial(_first_tokens_ms, mixed, length),
        f"{decode}, mixed node": partial(_decode_steps_ms, mixed, decode),
    }
    rows, skipped = list[_Row](), list[Skipped]()
    for work, measure in workloads.items():
        try:
            times_ms = asyncio.run(measure())
        except DoesNotFitError as error:
            skipped.append(Skipped(work, str(error)))
        else:
            first_ms = next(iter(times_ms.values()))
            rows += [_Row(work, kv, ms, first_ms / ms) for kv, ms in times_ms.items()]
    return Report.of_rows(launcher.describe(plan), rows, skipped=skipped)


async def _first_tokens_ms(plan: LaunchPlan, length: int) -> dict[str, float]:
    layout = plan.device_info.kv_layout
    assert layout
    prompt_blocks = len(layout.token_groups) * layout.blocks_for(length + 1) + layout.state_blocks
    blocks = _PROMPTS_PER_TIER * prompt_blocks
    reusable = layout.reusable_blocks(length) * layout.block_size
    host_gib = blocks * plan.device_info.block_bytes / GIB
    async with running_cluster(
        plan, max_model_len=length + 1, num_gpu_blocks_override=blocks, swap_space=host_gib
    ) as timer:
        return await time_tiers_ms(timer, length, reusable, _TIMED_RUNS)


async def time_tiers_ms(
    timer: ClusterTimer, length: int, reusable: int, runs: int
) -> dict[str, float]:
    """Returns each tier's median time to a first token. Raises if a hit is from another tier.

    A prompt of `length` tokens has a hit of `reusable` tokens when it is repeated.
    """
    # No `return_token_ids`: the first chunk would then repeat the prompt's ids.
    fields = {"max_tokens": 1, "temperature": 0, "stream": True}

    async def time_ms(prompt: list[int], tier: str) -> float:
        body = json.dumps({"prompt": prompt, **fields, "stream_options": {"include_usage": True}})
        data, before = body.encode(), await _hit_tokens(timer)
        started_s = time.perf_counter()
        stream = await timer.client.record(COMPLETIONS, data)
        device, host = (a - b for a, b in zip(await _hit_tokens(timer), before, strict=True))
        (first_token_s, _), *_, (_, last) = stream.chunks()
        details = last.usage.prompt_tokens_details if last.usage else None
        cached = (details.cached_tokens if details else None) or 0
        expected = reusable * (tier == "device"), reusable * (tier == "host")
        if (device, host) != expected or cached != sum(expected):
            raise BatonError(
                f"a prompt that was meant for the {tier} figure had {cached:,} cached "
                f"tokens: {device:,} from the device and {host:,} from the host"
            )
        return 1e3 * (first_token_s - started_s)

    times_ms = {tier: list[float]() for tier in TIERS}
    for _ in range(_WARM_UP_RUNS + runs):
        prompt = timer.random_prompt(length)
        for tier in TIERS:
            if tier == "host":  # evict the prompt, and fill the pool with KV that is not saved yet
                for _ in range(_PROMPTS_PER_TIER + 1):
                    await time_ms(timer.random_prompt(length), "cold")
            times_ms[tier].append(await time_ms(prompt, tier))
    return {tier: median(each[_WARM_UP_RUNS:]) for tier, each in times_ms.items()}


async def _hit_tokens(timer: ClusterTimer) -> tuple[int, int]:
    """Returns the tokens that all nodes have found so far on the device, and in host memory."""
    nodes = await timer.nodes()
    return sum(node.hit_tokens for node in nodes), sum(node.host_hit_tokens for node in nodes)


async def _decode_steps_ms(plan: LaunchPlan, work: Decode) -> dict[str, float]:
    if not plan.device_info.has_fp8:
        raise DoesNotFitError(f"{plan.device_info.device_name} has no FP8")
    steps_ms = dict[str, float]()
    for dtype in KVCacheDType:
        async with running_cluster(plan, kv_cache_dtype=dtype) as timer:
            steps_ms[dtype] = 1e3 * (await timer.time_decode(work)).step_s
    return steps_ms

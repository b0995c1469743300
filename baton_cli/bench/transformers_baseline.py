"""Times one mixed node on the CPU against transformers' `generate`, on the same prompts."""

from dataclasses import replace
from statistics import median
from typing import NamedTuple

from baton.core.errors import BatonError
from baton.core.settings import DType
from baton.multimodal.registry import reads_media
from baton_cli.bench.harness import running_child, running_cluster, with_mixed_nodes
from baton_cli.bench.load import require_success, send_workload
from baton_cli.bench.timer import ClusterTimer
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.launcher import LaunchPlan
from baton_cli.planner.settings import LoadSettings
from baton_cli.planner.workload import Workload

WORKLOADS = [LoadSettings(input_len=128, output_len=64, limit=batch) for batch in (1, 16)]
_ROUNDS = 3  # after one to warm up
_DTYPES = (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16)
_DROP_FACTOR = 2  # a dtype that warms up this many times slower than the best is not timed again


class GenerateBatch(NamedTuple):
    """Asks the child process for the time of one call to transformers' `generate`."""

    dtype: DType
    prompts: list[list[int]]  # of equal length
    output_tokens: int


class BaselineComparison(NamedTuple):
    """Both sides' median times from sending a batch to its last token."""

    work: LoadSettings
    baton_s: float
    transformers_s: float
    transformers_dtype: DType  # its fastest for this batch


def reason_to_skip(plan: LaunchPlan) -> str | None:
    """Says why the comparison cannot run for this model, or returns None."""
    needed = max(work.input_len + work.output_len for work in WORKLOADS)
    if reads_media(plan.config):
        return "the comparison takes a model that reads only text"
    if plan.config.quant_scheme:
        return "the comparison takes unquantized weights"
    if (longest := plan.engine.max_model_len or plan.config.max_positions) < needed:
        return f"the comparison needs {needed} tokens; --max-model-len is {longest}"
    return None


async def compare(plan: LaunchPlan) -> list[BaselineComparison]:
    """Starts one mixed node, whatever the plan's topology, and times both sides in turn."""
    load_format = plan.serve_config.checkpoint.load_format
    async with (
        running_cluster(with_mixed_nodes(plan)) as timer,
        running_child("transformers_generate", plan.config, load_format) as baseline,
    ):
        await baseline.receive(bool)
        return [await compare_on(work, timer, baseline) for work in WORKLOADS]


async def compare_on(
    work: LoadSettings, timer: ClusterTimer, baseline: ChildProcess
) -> BaselineComparison:
    """Times one workload in rounds: Baton, then transformers in each dtype."""
    baton_s, baseline_s = list[float](), {dtype: list[float]() for dtype in _DTYPES}
    for _ in range(1 + _ROUNDS):
        workload = Workload(replace(work, vocab_size=timer.vocab_size))  # new, uncached prompts
        timings = require_success(await send_workload(timer.client.server, workload))
        if (fewest := min(each.output_tokens for each in timings)) < work.output_len:
            raise BatonError(f"a request failed: it got {fewest} of {work.output_len} tokens")
        baton_s.append(max(each.ended_s for each in timings))
        prompts = [workload.prompt(index) for index in range(len(timings))]
        for dtype, times_s in baseline_s.items():
            baseline.send(GenerateBatch(dtype, prompts, work.output_len))
            times_s.append(await baseline.receive(float))
        limit_s = _DROP_FACTOR * min(times_s[0] for times_s in baseline_s.values())
        baseline_s = {dtype: each for dtype, each in baseline_s.items() if each[0] < limit_s}
    fastest = min((median(times_s[1:]), dtype) for dtype, times_s in baseline_s.items())
    return BaselineComparison(work, median(baton_s[1:]), *fastest)

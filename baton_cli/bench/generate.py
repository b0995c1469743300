"""Times one mixed node on the CPU against transformers' `generate`, on the same prompts."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median

from baton.core.errors import BatonError
from baton.core.settings import Device, DType, TopologySettings
from baton.multimodal.idefics3 import Idefics3Processor
from baton_cli.bench import load
from baton_cli.bench.settings import LoadSettings
from baton_cli.bench.specs import GenerateSpec, GenerateTurn
from baton_cli.flags import ServerSettings
from baton_cli.launch import launcher
from baton_cli.launch.child_process import ChildProcess
from baton_cli.launch.device_assignment import assign_topology
from baton_cli.planner.workload import Workload

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64
BATCHES = (1, 16)
ROUNDS = 3  # after one to warm up
_DTYPES = (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16)
_HOPELESS = 2  # a dtype that warms up this many times slower than the best is not timed again


@dataclass(frozen=True)
class Comparison:
    """Medians of the time from sending a batch to its last token."""

    batch: int
    baton_s: float
    transformers_s: float
    transformers_dtype: DType  # its fastest for this batch

    @property
    def ratio(self) -> float:
        return self.transformers_s / self.baton_s


def obstacle(plan: launcher.LaunchPlan) -> str | None:
    """Why `compare` would refuse this plan, if it would."""
    needed = PROMPT_TOKENS + OUTPUT_TOKENS
    if plan.device_info.device is not Device.CPU:
        return "the comparison with transformers runs on the CPU; pass --device cpu"
    if Idefics3Processor.for_model(plan.config):
        return "the comparison takes a model that reads only text"
    if plan.config.quant_scheme:
        return "transformers has no FP8 on the CPU"
    if find_spec("transformers") is None:
        return "transformers is not installed; `pip install transformers` to compare with it"
    if (longest := plan.engine.max_model_len or plan.config.max_positions) < needed:
        return f"the comparison needs {needed} tokens; --max-model-len is {longest}"
    return None


def compare(plan: launcher.LaunchPlan) -> list[Comparison]:
    """Starts its own cluster, whatever the plan's topology. The two sides take turns."""
    if reason := obstacle(plan):
        raise BatonError(reason)
    slots = assign_topology(TopologySettings(mixed=1), plan.device_info, plan.engine)
    return asyncio.run(_compare(replace(plan, assignments=slots)))


async def _compare(plan: launcher.LaunchPlan) -> list[Comparison]:
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(
            launcher.listen(plan.serve_config.router.host, plan.serve_config.router.port)
        )
        server = ServerSettings(launcher.url_of(listener), api_key=plan.serve_config.router.api_key)
        await stack.enter_async_context(launcher.launch(plan, listener))
        spec = GenerateSpec(plan.config, plan.serve_config.checkpoint.load_format)
        peer = await ChildProcess.start(
            "baton_cli.bench.entrypoints.transformers_generate", "transformers", spec
        )
        stack.push_async_callback(peer.stop)
        await peer.receive(bool)
        return [await _take_turns(server, peer, batch, plan.config.vocab_size) for batch in BATCHES]


async def _take_turns(
    server: ServerSettings, peer: ChildProcess, batch: int, vocab_size: int
) -> Comparison:
    settings = LoadSettings(
        input_len=PROMPT_TOKENS, output_len=OUTPUT_TOKENS, limit=batch, vocab_size=vocab_size
    )
    ours_s: list[float] = []
    theirs_s: defaultdict[DType, list[float]] = defaultdict(list)
    dtypes = list(_DTYPES)
    for is_warm in (False, *[True] * ROUNDS):
        workload = Workload(settings)  # new prompts, so that no cache knows them
        ours_s.append(await _time_baton(server, workload))
        prompts = [workload.prompt(index) for index in range(batch)]
        for dtype in dtypes:
            peer.send(GenerateTurn(dtype, prompts, OUTPUT_TOKENS))
            theirs_s[dtype].append(await peer.receive(float))
        if not is_warm:
            limit_s = _HOPELESS * min(theirs_s[dtype][0] for dtype in dtypes)
            dtypes = [dtype for dtype in dtypes if theirs_s[dtype][0] < limit_s]
    best_s, best = min((median(theirs_s[dtype][1:]), dtype) for dtype in dtypes)
    return Comparison(batch, median(ours_s[1:]), best_s, best)


async def _time_baton(server: ServerSettings, workload: Workload) -> float:
    outcomes = await load.run(server, workload)
    for outcome in outcomes:
        if outcome.error or outcome.output_tokens != OUTPUT_TOKENS:
            problem = outcome.error or f"it got {outcome.output_tokens} of {OUTPUT_TOKENS} tokens"
            raise BatonError(f"a request failed: {problem}")
    return max(outcome.chunks_s[-1] for outcome in outcomes)

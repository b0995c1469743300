"""The floor of a workload, the least time that the device's ceilings allow, and its measurement."""

from dataclasses import dataclass

from baton.core.settings import Device
from baton.engine.step_cost import StepCostModel, StepLoad
from baton_cli.bench.harness import column
from baton_cli.bench.timer import ClusterTimer, Decode, Prefill
from baton_cli.launch.child_process import query_child
from baton_cli.launch.launcher import LaunchPlan
from baton_cli.launch.specs import ProbeSpec
from baton_cli.planner.simulation.profile import ModelCosts

LONG_PROMPT_TOKENS = {Device.CUDA: 8192, Device.CPU: 1024}


@dataclass
class Measurement:
    """The measured time of a workload, beside its floor."""

    work: str = column("Work")
    measured_ms: float = column("Measured", "{:,.3f} ms")
    floor_ms: float = column("Floor", "{:,.3f} ms")
    share: float = column("Floor / measured", "{:.2f}", init=False)

    def __post_init__(self) -> None:
        self.share = self.floor_ms / self.measured_ms


@dataclass(frozen=True)
class MemoryFloor(StepCostModel):
    """The time to read a step's weights and KV once: the floor of a decode step."""

    costs: ModelCosts

    def predict_s(self, load: StepLoad) -> float:
        kv_bytes = (load.short_kv_tokens + load.chunk_kv_tokens) * self.costs.kv_bytes_per_token
        kv_bytes += load.spans * self.costs.state_bytes
        return (self.costs.weight_bytes(load.tokens) + kv_bytes) / self.costs.read_bytes_per_s


@dataclass(frozen=True)
class ComputeFloor(StepCostModel):
    """The time of a step's FLOPs at the device's sustained rates: the floor of a prefill."""

    costs: ModelCosts

    def predict_s(self, load: StepLoad) -> float:
        costs = self.costs
        flops = load.tokens * costs.layer_flops_per_token + load.spans * costs.head_flops
        flops += load.pairs * costs.attention_flops_per_pair
        fp8_flops = load.tokens * costs.fp8_flops_per_token
        fp8_s = fp8_flops / (costs.fp8_flops_per_s or costs.flops_per_s)
        return (flops - fp8_flops) / costs.flops_per_s + fp8_s


async def measure_costs(plan: LaunchPlan) -> ModelCosts:
    """Measures the device's ceilings and counts the model's work, in a child process."""
    spec = ProbeSpec(plan.config, plan.engine, plan.serve_config.transfer)
    return await query_child("baton_cli.planner.entrypoints.costs", spec, ModelCosts)


async def measure(
    timer: ClusterTimer, costs: ModelCosts, work: Decode | Prefill, note: str = ""
) -> Measurement:
    """Times a workload and works out its floor. A prompt is shortened to fit the model."""
    if isinstance(work, Decode):
        time_s, kv_tokens = await timer.time_decode(work)
        outside = (length := kv_tokens // work.batch) - costs.windows.keys(length - 1)
        load = StepLoad.decode(work.batch, kv_tokens - work.batch * outside)
        floor_s = MemoryFloor(costs).predict_s(load)
    else:
        work = work._replace(prompt_tokens=min(work.prompt_tokens, timer.max_model_len - 1))
        time_s = await timer.time_prefill(work)
        load = StepLoad().plus(0, work.prompt_tokens, costs.windows)
        floor_s = work.prompts * ComputeFloor(costs).predict_s(load)
    return Measurement(f"{work}{note}", 1e3 * time_s, 1e3 * floor_s)

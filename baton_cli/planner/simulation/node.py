"""A node of the full simulator, and the description of a node that both simulators use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from baton.core.kv import Fingerprint, KVLayout
from baton.core.kv_transfer import PoolAddress, PoolHandle, TransferDone
from baton.core.node import Limits, NodeInfo, NodeRole
from baton.core.slo import Slo
from baton.engine.chunk_sizer import ChunkSizer
from baton.engine.scheduler import Scheduler
from baton.engine.step import StepResult, StepTiming
from baton.engine.step_cost import StepLoad
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from baton.node.events import Event, StepDone
from baton.node.step_stats import StepStats
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.harness import HarnessNode, QueuedStep
from baton_cli.planner.simulation.profile import Profile
from baton_cli.planner.simulation.runner import SimulatedRunner

SIMULATED = "simulated-not-a-model"  # names a node's checkpoint, host and transport
_VOCAB_SIZE = 1 << 32
# The spans that catch up after repeats may take this share of the token budget.
_BUDGET_SHARE = 0.25


@dataclass(frozen=True)
class NodeShape:
    """A simulated node's cost model, KV pool size and scheduler limits."""

    profile: Profile
    pool_tokens: int
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    context_limit: int | None = None  # --max-model-len
    max_repeats: int = 64  # of a decode step; 1 takes each step through the scheduler
    slo: Slo | None = None  # if set, chunks are sized to its tpot

    @property
    def blocks(self) -> int:
        return self.pool_tokens // self.block_size

    @property
    def max_model_len(self) -> int:
        return min(self.blocks * self.block_size, self.context_limit or self.pool_tokens)

    @cached_property
    def decode_steps_s(self) -> list[float]:
        """The time of a decode step without its KV reads, indexed by batch size."""
        return [self.profile.predict_s(StepLoad.decode(n)) for n in range(self.max_num_seqs + 1)]

    def info(self, role: NodeRole, number: int) -> NodeInfo:
        """Returns what a node of this shape would tell a router about itself."""
        name = f"{role}-{number}"
        layout = KVLayout(1, 1, 1, self.block_size, SIMULATED, element_bytes=2)
        return NodeInfo(
            id=name,
            incarnation=name,
            role=role,
            host=SIMULATED,
            address=name,
            front_pid=0,
            ranks=(),
            fingerprint=Fingerprint(SIMULATED, layout),
            limits=Limits(
                self.max_model_len, self.max_num_seqs, self.max_num_batched_tokens, _VOCAB_SIZE
            ),
            caches_prefixes=True,
        )


class _RepeatedStepStats(StepStats):
    """Step statistics in which one recorded step stands for `repeats` equal steps."""

    repeats = 1

    def record(self, working_s: float, is_single_token: bool) -> None:
        step_s = working_s / self.repeats
        super().record(step_s, is_single_token)
        self.steps += self.repeats - 1
        self.working_s += working_s - step_s


class SimulatedNode(HarnessNode):
    """A real scheduler and real roles, whose steps take the times that a profile predicts."""

    def __init__(
        self,
        info: NodeInfo,
        shape: NodeShape,
        clock: Clock,
        on_events: Callable[[str, list[Event]], None],
    ) -> None:
        """When a step ends, `on_events` is called with the node's id and the resulting events."""
        cache = KVCacheManager(info.fingerprint, BlockPool(shape.blocks))
        sizer = ChunkSizer.of(shape.slo, shape.max_num_batched_tokens)
        addresses = (PoolAddress(SIMULATED, info.id.encode(), can_cut_off=False),)
        handle = PoolHandle(1, info.fingerprint.layout.pool_spec(shape.blocks), addresses)
        self._step_stats = _RepeatedStepStats()
        scheduler = Scheduler(cache, info.limits, chunk_policy=sizer)
        super().__init__(info, scheduler, handle, self._step_stats)
        self._sizes_chunks = sizer is not None
        self._shape, self._handle_events = shape, on_events
        self.runner = SimulatedRunner(
            clock, shape.profile, self.launched, self._max_repeats, self._step_done
        )

    def _max_repeats(self, batch: int) -> int:
        """Limits repeats so that the pool has room for all their tokens, with no preemption."""
        if self._sizes_chunks:  # the sizer would mistake catch-up spans for prefill
            return 1
        shape = self._shape
        free_tokens = (self.scheduler.kv_cache.pool.available - batch) * shape.block_size
        tokens = min(free_tokens, int(_BUDGET_SHARE * shape.max_num_batched_tokens))
        return min(shape.max_repeats, tokens // batch)

    def _step_done(
        self, queued: QueuedStep, result: StepResult, timing: StepTiming, repeats: int
    ) -> None:
        """Reports a step and its transfers. KV travels by layer, so it lands with its step."""
        self._step_stats.repeats = repeats
        landed = [TransferDone(transfer.number, SIMULATED) for transfer, _ in queued.writes]
        self._handle_events(self.info.id, [StepDone(queued.step, result, timing), *landed])

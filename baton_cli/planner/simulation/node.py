"""A real node's state machine around a simulated runner. It does what the rank loop does."""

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
from baton.engine.step_times import StepLoad
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from baton.node.events import Event, StepDone
from baton.node.step_stats import StepStats
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.harness import HarnessNode, QueuedStep
from baton_cli.planner.simulation.profile import Profile
from baton_cli.planner.simulation.runner import SimulatedRunner

SIMULATED = "simulated-not-a-model"  # its checkpoint, host and transport
_VOCAB_SIZE = 1 << 32
# The spans that follow repeats take up the token budget. This leaves most of it to prompts.
_BUDGET_SHARE = 0.25


@dataclass(frozen=True)
class NodeShape:
    profile: Profile
    pool_tokens: int
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    longest: int | None = None  # --max-model-len
    most_repeats: int = 64  # of a decode step; 1 takes each step through the scheduler
    slo: Slo | None = None  # that its steps are sized to

    @property
    def blocks(self) -> int:
        return self.pool_tokens // self.block_size

    @property
    def max_model_len(self) -> int:
        return min(self.blocks * self.block_size, self.longest or self.pool_tokens)

    @cached_property
    def decode_steps_s(self) -> list[float]:
        """By the batch: the time of a decode step, without reading its KV."""
        return [self.profile.predict_s(StepLoad.decode(n)) for n in range(self.max_num_seqs + 1)]

    def info(self, role: NodeRole, number: int) -> NodeInfo:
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


class RepeatedStepStats(StepStats):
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
        turn: Callable[[str, list[Event]], None],
    ) -> None:
        """When a step ends, `turn` is called with the node's id and the resulting events."""
        cache = KVCacheManager(info.fingerprint, BlockPool(shape.blocks))
        sizer = ChunkSizer.of(shape.slo, shape.max_num_batched_tokens)
        addresses = (PoolAddress(SIMULATED, info.id.encode(), can_cut_off=False),)
        handle = PoolHandle(1, info.fingerprint.layout.pool_spec(shape.blocks), addresses)
        self._step_stats = RepeatedStepStats()
        super().__init__(
            info, Scheduler(cache, info.limits, chunk_policy=sizer), handle, self._step_stats
        )
        self._sizes_chunks = sizer is not None
        self._shape, self._turn = shape, turn
        self.runner = SimulatedRunner(
            clock, shape.profile, self.launched, self._most_repeats, self._step_done
        )

    def _most_repeats(self, batch: int) -> int:
        """Never past a preemption: the pool must have room for all that they draw."""
        if self._sizes_chunks:  # it would take the spans that follow repeats for prompts
            return 1
        shape = self._shape
        room_tokens = (self.scheduler.kv_cache.pool.available - batch) * shape.block_size
        tokens = min(room_tokens, int(_BUDGET_SHARE * shape.max_num_batched_tokens))
        return min(shape.most_repeats, tokens // batch)

    def _step_done(
        self, queued: QueuedStep, result: StepResult, timing: StepTiming, repeats: int
    ) -> None:
        """KV travels layer by layer, so it has landed when its step ends."""
        self._step_stats.repeats = repeats
        landed = [TransferDone(transfer.number, SIMULATED) for transfer, _ in queued.writes]
        self._turn(self.info.id, [StepDone(queued.step, result, timing), *landed])

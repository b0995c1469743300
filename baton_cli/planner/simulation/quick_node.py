"""A node reduced to counts: it makes the scheduler's steps, at no cost for each token."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil, inf

from baton.engine.chunk_sizer import MIN_CHUNK_TOKENS, step_time_limit_s
from baton.engine.step_times import StepLoad
from baton_cli.planner.simulation.clock import Clock
from baton_cli.planner.simulation.node import NodeShape, RepeatedStepStats
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.traces import TracedRequest
from router.placement.policies import KV_TOKENS_PER_COMPUTED

_MOST_CHUNK_REPEATS = 16


@dataclass(slots=True, eq=False)
class QuickJob:
    outcome: Outcome
    prompt_tokens: int
    owner: "QuickNode"  # that generates its answer
    computed: int
    at_s: float  # when it reaches the node that has it next


class QuickNode:
    def __init__(
        self,
        shape: NodeShape,
        clock: Clock,
        computed: Callable[["QuickNode", QuickJob], None],
        ended: Callable[["QuickNode", Outcome], None],
    ) -> None:
        """It calls `computed` with a prompt's first token, and `ended` with an answer's last."""
        # The router's books.
        self.sequences = self.kv_tokens = self.backlog_tokens = self.held_tokens = 0
        self.load = self.turn = 0.0
        self.awaited_by: list[Outcome] = []
        # A piece of a prefix stays until a pool's worth of new tokens has come since its last use.
        self.pieces: dict[int, int] = {}  # by id: the tokens that had come by then
        self.evicted = self._taken = 0

        self.step_stats, self.started = RepeatedStepStats(), 0

        self._shape, self._profile, self._clock = shape, shape.profile, clock
        self._singles_s = shape.singles_s
        self._target_s = shape.slo.tpot_s if shape.slo else inf
        self._computed, self._ended = computed, ended
        self._inbox: deque[QuickJob] = deque()
        self._steps = 0
        self._batch: list[tuple[int, int, Outcome]] = []  # a heap, by the number of the last step
        self._joins = 0
        self._context_tokens = 0  # of the whole batch
        # On the device: a step. It is repeated if it only decodes, or is sized and ends no prompt.
        self._times = 0
        self._has_chunks = False
        self._started_s = self._step_s = 0.0
        self._ends_s = inf
        self._completes: list[QuickJob] = []

    @property
    def running(self) -> int:
        return len(self._batch)

    def hand_back(self) -> list[tuple[Outcome, int]]:
        """Drops the answers that it is decoding. Returns each with the tokens that it lacks."""
        dropped = [(outcome, last_step - self._steps) for last_step, _, outcome in self._batch]
        for outcome, left in dropped:
            self.kv_tokens -= (
                outcome.request.prompt_tokens + outcome.request.output_tokens - 1 - left
            )
        self.sequences -= len(dropped)
        self._context_tokens = 0
        self._batch.clear()
        self.weigh()
        return dropped

    def weigh(self) -> None:
        self.load = (
            self.backlog_tokens
            + self.held_tokens
            + self.kv_tokens // KV_TOKENS_PER_COMPUTED
            + self.turn
        )

    def hits(self, ids: tuple[int, ...]) -> int:
        gone = (at for at, key in enumerate(ids) if self.pieces.get(key, -1) < self.evicted)
        return next(gone, len(ids))

    def cache(self, request: TracedRequest, cached_tokens: int) -> None:
        self._taken += request.prompt_tokens - cached_tokens
        self.pieces |= dict.fromkeys(request.prefix_ids, self._taken)
        self.evicted = max(self._taken + request.prompt_tokens // 2 - self._shape.pool_tokens, 0)

    def receive(self, job: QuickJob) -> None:
        self._inbox.append(job)
        self.started += 1
        if self._ends_s == inf:
            self._start(scheduled_s=0.0)
        elif not self._has_chunks and (times := self._times_before(job)) < self._times:
            self._run(times)

    def join(self, job: QuickJob) -> None:
        """From the next step on, it decodes."""
        self._joins += 1
        last_step = self._steps + job.outcome.request.output_tokens - 1
        heappush(self._batch, (last_step, self._joins, job.outcome))
        self._context_tokens += job.prompt_tokens

    def _start(self, scheduled_s: float) -> None:
        """Two steps are in flight, so this one was scheduled as the last began, if it had work."""
        inbox, batch, now_s = self._inbox, self._batch, self._clock.now_s
        if not batch:
            if not inbox:
                return
            scheduled_s = max(scheduled_s, inbox[0].at_s)
        budget = self._shape.max_num_batched_tokens - len(batch)
        chunks = chunk_tokens = pairs = 0
        times = 1
        while inbox and (job := inbox[0]).at_s <= scheduled_s and chunk_tokens < budget:
            if job.computed == job.prompt_tokens:
                self.join(inbox.popleft())
                continue
            size = min(job.prompt_tokens - job.computed, budget - chunk_tokens)
            start = job.computed
            if batch and self._target_s < inf:
                if not (size := self._cut(chunks, chunk_tokens, pairs, start, size)):
                    break
                left = (job.prompt_tokens - start - 1) // size
                if not chunks and left > 1 and batch[0][0] - self._steps > 1:
                    times = min(left, batch[0][0] - self._steps, _MOST_CHUNK_REPEATS)
                    start += (times - 1) * size // 2  # that of the one in the middle
                    size = self._cut(0, 0, 0, start, size)
            chunks, chunk_tokens = chunks + 1, chunk_tokens + size
            pairs += size * start + size * (size + 1) // 2
            job.computed += times * size
            if job.computed < job.prompt_tokens:
                break
            self._completes.append(inbox.popleft())

        singles, self._has_chunks = len(batch), chunks > 0
        times = times if chunks else min(batch[0][0] - self._steps, self._shape.most_repeats)
        kv_tokens = self._context_tokens + singles * (times + 1) // 2  # contexts grow meanwhile
        self._started_s = max(now_s, scheduled_s)
        if chunks:
            spans, tokens = singles + chunks, singles + chunk_tokens
            self._step_s = self._profile.predict_s(
                StepLoad(spans, tokens, kv_tokens, 0, pairs, pairs)
            )
        else:
            self._step_s = self._singles_s[singles] + kv_tokens * self._profile.kv_token_s
            times = min(times, self._times_before(inbox[0])) if inbox else times
        self._run(times)

    def _cut(self, chunks: int, chunk_tokens: int, pairs: int, start: int, most: int) -> int:
        """What `StepSizer.cut` gives once it has learned the profile."""
        singles, kv_tokens, profile = len(self._batch), self._context_tokens, self._profile
        spans, tokens = singles + chunks + 1, singles + chunk_tokens
        limit_s = step_time_limit_s(
            self._target_s, self._singles_s[singles] + kv_tokens * profile.kv_token_s
        )

        def over_s(size: int) -> float:
            more = size * start + size * (size + 1) // 2
            return (
                profile.predict_s(
                    StepLoad(spans, tokens + size, kv_tokens, 0, pairs + more, pairs + more)
                )
                - limit_s
            )

        if (size_over_s := over_s(size := most)) <= 0:
            return most
        if most <= MIN_CHUNK_TOKENS or over_s(MIN_CHUNK_TOKENS) > 0:
            return 0 if chunks else min(most, MIN_CHUNK_TOKENS)
        last, last_over_s = 2 * size, over_s(2 * size)
        while size_over_s > 0:  # by secants, which stay above the root of a convex curve
            stride = ceil(size_over_s * (last - size) / (last_over_s - size_over_s))
            last, last_over_s, size = size, size_over_s, max(size - stride, MIN_CHUNK_TOKENS)
            size_over_s = over_s(size)
        return size

    def _times_before(self, job: QuickJob) -> int:
        return max(ceil((job.at_s - self._started_s) / self._step_s), 0) + 1

    def _run(self, times: int) -> None:
        self._times, self._ends_s = times, self._started_s + times * self._step_s
        self._clock.at(self._ends_s, self._finish)

    def _finish(self) -> None:
        now_s, batch = self._clock.now_s, self._batch
        if now_s != self._ends_s:  # the repeats were cut short
            return
        drawn, self._steps = len(batch) * self._times, self._steps + self._times
        self._context_tokens += drawn
        self.kv_tokens += drawn
        self.step_stats.repeats = self._times
        self.step_stats.record(now_s - self._started_s, is_single_token=False)
        self._times = 0
        while batch and batch[0][0] == self._steps:
            outcome = heappop(batch)[2]
            request = outcome.request
            self._context_tokens -= request.prompt_tokens + request.output_tokens - 1
            self._ended(self, outcome)
        while self._completes:
            self._computed(self, self._completes.pop(0))
        self._ends_s = inf
        self._start(scheduled_s=now_s - self._step_s)

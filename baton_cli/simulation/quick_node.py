"""A node reduced to counts: it makes the scheduler's steps, at no cost for each token."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil, inf

from baton_cli.bench.traces import TracedRequest
from baton_cli.simulation.clock import Clock
from baton_cli.simulation.node import NodeShape
from baton_cli.simulation.outcome import Outcome
from router.placement.policies import KV_TOKENS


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

        self._shape, self._profile, self._clock = shape, shape.profile, clock
        self._singles_s = shape.singles_s
        self._computed, self._ended = computed, ended
        self._inbox: deque[QuickJob] = deque()
        self._steps = 0
        self._batch: list[tuple[int, int, Outcome]] = []  # a heap, by the number of the last step
        self._joins = 0
        self._context_tokens = 0  # of the whole batch
        # On the device: a step, which is repeated if it only decodes.
        self._times = 0
        self._started_s = self._step_s = 0.0
        self._ends_s = inf
        self._completes: list[QuickJob] = []

    def weigh(self) -> None:
        self.load = self.backlog_tokens + self.held_tokens + self.kv_tokens // KV_TOKENS + self.turn

    def hits(self, ids: tuple[int, ...]) -> int:
        gone = (at for at, key in enumerate(ids) if self.pieces.get(key, -1) < self.evicted)
        return next(gone, len(ids))

    def cache(self, request: TracedRequest, cached_tokens: int) -> None:
        self._taken += request.prompt_tokens - cached_tokens
        self.pieces |= dict.fromkeys(request.prefix_ids, self._taken)
        self.evicted = max(self._taken + request.prompt_tokens // 2 - self._shape.pool_tokens, 0)

    def receive(self, job: QuickJob) -> None:
        self._inbox.append(job)
        if self._ends_s == inf:
            self._start(scheduled_s=0.0)
        elif self._times > 1 and (times := self._times_before(job)) < self._times:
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
        while inbox and (job := inbox[0]).at_s <= scheduled_s and chunk_tokens < budget:
            if job.computed == job.prompt_tokens:
                self.join(inbox.popleft())
                continue
            size = min(job.prompt_tokens - job.computed, budget - chunk_tokens)
            chunks, chunk_tokens = chunks + 1, chunk_tokens + size
            pairs += size * job.computed + size * (size + 1) // 2
            job.computed += size
            if job.computed == job.prompt_tokens:
                self._completes.append(inbox.popleft())

        singles = len(batch)
        times = 1 if chunks else min(batch[0][0] - self._steps, self._shape.most_repeats)
        kv_tokens = self._context_tokens + singles * (times + 1) // 2  # contexts grow meanwhile
        self._started_s = max(now_s, scheduled_s)
        if chunks:
            spans, tokens = singles + chunks, singles + chunk_tokens
            self._step_s = self._profile.totals_s(spans, tokens, kv_tokens, pairs)
        else:
            self._step_s = self._singles_s[singles] + kv_tokens * self._profile.kv_token_s
        self._run(min(times, self._times_before(inbox[0])) if inbox and times > 1 else times)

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

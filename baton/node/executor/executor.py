"""Rank 0's hold on the others: whatever its own worker does, theirs do too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from queue import SimpleQueue
from threading import Thread

from baton.core.desired_state import NO_WEIGHTS_ID, DesiredState, WorkerState
from baton.core.kv_transfer import KVTransfer, PoolHandle, TransferEvent
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.core.weight_updates import (
    BeginUpdate,
    LoadWeights,
    TaskResult,
    WeightUpdateRequest,
)
from baton.engine.step import LaunchedStep, LayerHook, NewSequence, Step
from baton.kv_cache.tiers.base import Swap
from baton.node.events import AllowWrites, CloseChannel, ForbidWrites, SwapDone
from baton.node.executor.channel import Barrier, Open, Run, Ship, WorkerChannel
from baton.node.executor.protocols import Messager, Tell, Worker, WorkerReply, attempt


class RemoteWorker:
    """Another rank, and a stand-in for its messager. If it goes, this process fails."""

    def __init__(self, line: WorkerChannel) -> None:
        self.send = line.send
        self.reports: SimpleQueue[WorkerReply] = SimpleQueue()  # the first says that it has started
        self.swaps: SimpleQueue[SwapDone] = SimpleQueue()
        self.roll_calls: SimpleQueue[Barrier] = SimpleQueue()
        Thread(target=self._listen, args=(line,), daemon=True).start()

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        self.send(AllowWrites(grant, tuple(blocks)))

    def forbid(self, grant: int) -> None:
        self.send(ForbidWrites(grant))

    def open(self, peer: str, pool: PoolHandle, tell: Tell) -> None:
        self._tell = tell
        self.send(Open(peer, pool))

    def close(self, peer: str) -> None:
        self.send(CloseChannel(peer))

    def send_blocks(self, transfers: Sequence[KVTransfer]) -> None:
        self.send(Ship(tuple(transfers)))

    def _listen(self, line: WorkerChannel) -> None:
        while True:
            match word := line.receive():
                case WorkerReply():
                    self.reports.put(word)
                case SwapDone():
                    self.swaps.put(word)
                case Barrier():
                    self.roll_calls.put(word)
                case _:
                    assert isinstance(word, TransferEvent)
                    self._tell(word)


class Executor:
    def __init__(self, worker: Worker, followers: Sequence[RemoteWorker] = ()) -> None:
        """Waits until they have all started."""
        self.worker = worker
        self._followers = followers
        self.condition = self._sum_up(WorkerReply(worker.condition)).condition

    @property
    def messagers(self) -> list[Messager]:
        return [self.worker.messager, *self._followers]

    def barrier(self) -> None:
        """Returns when every messager has caught up. So a frozen rank freezes the whole node."""
        for follower in self._followers:
            follower.send(Barrier())
        for follower in self._followers:
            follower.roll_calls.get()

    def launch(self, step: Step, hook: LayerHook | None) -> LaunchedStep:
        if self._followers:
            order = Run(
                replace(step, new_sequences=tuple(map(_for_followers, step.new_sequences))),
                bool(hook),
            )
            for follower in self._followers:
                follower.send(order)
        return self.worker.runner.launch(step, hook)

    def swap(self, swap: Swap) -> Callable[[], None]:
        for follower in self._followers:
            follower.send(swap)
        wait_for_own = self.worker.runner.swap(swap)

        def wait() -> None:
            wait_for_own()
            for follower in self._followers:
                follower.swaps.get()

        return wait

    def run_task(self, task: DesiredState | WeightUpdateRequest) -> WorkerReply:
        """Runs a task on every rank, and merges their replies."""
        before = self.condition
        for rank, follower in enumerate(self._followers, 1):
            follower.send(_part_of(task, rank))
        report = self._sum_up(attempt(self.worker, _part_of(task, 0)))
        self.condition = report.condition
        if isinstance(task, DesiredState) and report.error and self._followers:
            weights_asleep = task.weights_asleep or before.weights_asleep
            pool_asleep = task.pool_asleep or not before.pool
            asleep = replace(task, weights_asleep=weights_asleep, pool_asleep=pool_asleep)
            if asleep != task:  # those that did wake go back, so that all can try again together
                return self.run_task(asleep)._replace(error=report.error)
        return report

    def _sum_up(self, own: WorkerReply) -> WorkerReply:
        conditions, results, errors = zip(
            own, *(follower.reports.get() for follower in self._followers), strict=True
        )
        weights_id, *others = {each.weights_id for each in conditions}
        pools = [each.pool for each in conditions]
        whole = WorkerState(
            NO_WEIGHTS_ID if others else weights_id,
            any(each.weights_asleep for each in conditions),
            tuple(chain(*pools)) if all(pools) else None,
        )
        digest, *other_digests = {result.checkpoint_digest for result in results}
        sources = tuple(source for result in results for source in result.sources)
        error = next(filter(None, errors), None)
        if other_digests and not error:
            error = "its hosts see different checkpoints there"
        return WorkerReply(whole, TaskResult(digest, sources), error)


def _for_followers(join: NewSequence) -> NewSequence:
    """They take their tokens from rank 0, and help only to read a prompt."""
    request, wanted = join.request, join.request.params
    params = SamplingParams(1, prompt_logprobs=wanted.prompt_logprobs, pooling=wanted.pooling)
    token_ids = pack(()) if wanted.prompt_logprobs is None else request.token_ids
    return NewSequence(join.row, Request(token_ids, request.prompt_len, params))


def _part_of(
    task: DesiredState | WeightUpdateRequest, rank: int
) -> DesiredState | WeightUpdateRequest:
    match task:
        case BeginUpdate(conduit=conduit):
            return replace(task, conduit=replace(conduit, rank=conduit.rank + rank))
        case LoadWeights(sources=sources):
            return replace(task, sources=sources[rank : rank + 1])
    return task

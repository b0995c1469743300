"""Rank 0's hold on the others: whatever its own plant does, theirs do too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from queue import SimpleQueue
from threading import Thread

from baton.core.errands import Errand, Fetch, Inspect, Plug
from baton.core.packed import pack
from baton.core.regime import NO_WEIGHTS, Regime
from baton.core.request import Request, SamplingParams
from baton.core.shipping import MessagerNews, PoolHandle, Shipment
from baton.engine.step import Join, Launched, LayerHook, Step, Swap
from baton.node.crew.line import Line, Open, RollCall, Run, Ship
from baton.node.crew.plant import Messager, Plant, Report, Tell, attempt
from baton.node.events import Allow, CloseChannel, Condition, Forbid, Swapped


class Follower:
    """Another rank, and a stand-in for its messager. If it goes, this process fails."""

    def __init__(self, line: Line) -> None:
        self.send = line.send
        self.reports: SimpleQueue[Report] = SimpleQueue()  # the first says that it has started
        self.swaps: SimpleQueue[Swapped] = SimpleQueue()
        self.roll_calls: SimpleQueue[RollCall] = SimpleQueue()
        Thread(target=self._listen, args=(line,), daemon=True).start()

    def allow(self, grant: int, blocks: Sequence[int]) -> None:
        self.send(Allow(grant, tuple(blocks)))

    def forbid(self, grant: int) -> None:
        self.send(Forbid(grant))

    def open(self, peer: str, pool: PoolHandle, tell: Tell) -> None:
        self._tell = tell
        self.send(Open(peer, pool))

    def close(self, peer: str) -> None:
        self.send(CloseChannel(peer))

    def ship(self, shipments: Sequence[Shipment]) -> None:
        self.send(Ship(tuple(shipments)))

    def _listen(self, line: Line) -> None:
        while True:
            match word := line.receive():
                case Report():
                    self.reports.put(word)
                case Swapped():
                    self.swaps.put(word)
                case RollCall():
                    self.roll_calls.put(word)
                case _:
                    assert isinstance(word, MessagerNews)
                    self._tell(word)


class Crew:
    def __init__(self, plant: Plant, followers: Sequence[Follower] = ()) -> None:
        """Waits until they have all started."""
        self.plant = plant
        self._followers = followers
        self.condition = self._sum_up(Report(plant.condition)).condition

    @property
    def messagers(self) -> list[Messager]:
        return [self.plant.messager, *self._followers]

    def roll_call(self) -> None:
        """Returns when every messager has caught up. So a frozen rank freezes the whole node."""
        for follower in self._followers:
            follower.send(RollCall())
        for follower in self._followers:
            follower.roll_calls.get()

    def launch(self, step: Step, hook: LayerHook | None) -> Launched:
        if self._followers:
            order = Run(replace(step, joins=tuple(map(_for_followers, step.joins))), bool(hook))
            for follower in self._followers:
                follower.send(order)
        return self.plant.runner.launch(step, hook)

    def swap(self, swap: Swap) -> Callable[[], None]:
        for follower in self._followers:
            follower.send(swap)
        wait_for_own = self.plant.runner.swap(swap)

        def wait() -> None:
            wait_for_own()
            for follower in self._followers:
                follower.swaps.get()

        return wait

    def do(self, task: Regime | Errand) -> Report:
        """Each rank's answer is a line of the whole, but for an `Inspect`, which has one."""
        before = self.condition
        for rank, follower in enumerate(self._followers, 1):
            follower.send(_part_of(task, rank))
        report = self._sum_up(attempt(self.plant, _part_of(task, 0)))
        self.condition = report.condition
        if isinstance(task, Inspect) and not report.error:
            identity, *others = set(report.answer.split("\n"))
            error = "its hosts see different checkpoints there" if others else None
            return report._replace(answer=identity, error=error)
        if isinstance(task, Regime) and report.error and self._followers:
            weights_asleep = task.weights_asleep or before.weights_asleep
            pool_asleep = task.pool_asleep or not before.pool
            asleep = replace(task, weights_asleep=weights_asleep, pool_asleep=pool_asleep)
            if asleep != task:  # those that did wake go back, so that all can try again together
                return self.do(asleep)._replace(error=report.error)
        return report

    def _sum_up(self, own: Report) -> Report:
        conditions, answers, errors = zip(
            own, *(follower.reports.get() for follower in self._followers), strict=True
        )
        weights_id, *others = {each.weights_id for each in conditions}
        pools = [each.pool for each in conditions]
        whole = Condition(
            NO_WEIGHTS if others else weights_id,
            any(each.weights_asleep for each in conditions),
            tuple(chain(*pools)) if all(pools) else None,
        )
        return Report(whole, "\n".join(filter(None, answers)), next(filter(None, errors), None))


def _for_followers(join: Join) -> Join:
    """They take their tokens from rank 0, and help only to read a prompt."""
    request, wanted = join.request, join.request.params
    params = SamplingParams(1, prompt_logprobs=wanted.prompt_logprobs, pooling=wanted.pooling)
    token_ids = pack(()) if wanted.prompt_logprobs is None else request.token_ids
    return Join(join.row, Request(token_ids, request.prompt_len, params))


def _part_of(task: Regime | Errand, rank: int) -> Regime | Errand:
    match task:
        case Plug(conduit=conduit):
            return replace(task, conduit=replace(conduit, rank=conduit.rank + rank))
        case Fetch(lender=str(lenders)):
            return replace(task, lender="".join(lenders.split("\n")[rank : rank + 1]))
    return task

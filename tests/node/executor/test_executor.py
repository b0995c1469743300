"""How ranks find each other, and how their messagers are made one."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from baton.core.desired_state import INITIAL_WEIGHTS_ID, DesiredState, WorkerState
from baton.core.errors import BatonError
from baton.core.kv_transfer import ChannelOpened, KVTransfer, LayerTiming, PoolHandle, TransferDone
from baton.core.shard import Shard
from baton.core.weight_updates import TaskResult
from baton.distributed.rendezvous import Rendezvous
from baton.node.executor.channel import Barrier, WorkerChannel
from baton.node.executor.executor import Executor, RemoteWorker
from baton.node.executor.kv_sender import ShardedKVSender, routes
from baton.node.executor.protocols import WorkerReply
from baton.node.executor.worker_loop import WorkerLoop
from baton_cli.launch.ranks import until_all
from tests.support.ranks import plain_pool


def shares(size, kv_heads):
    return [SimpleNamespace(heads=Shard(rank, size).kv_heads(kv_heads)) for rank in range(size)]


@pytest.mark.parametrize("kv_heads", [1, 2, 3, 8])
def test_every_head_of_every_target_has_exactly_one_writer(kv_heads):
    for source_size, target_size in product(range(1, 9), repeat=2):
        sources, targets = shares(source_size, kv_heads), shares(target_size, kv_heads)
        written = [
            (target, head)
            for source, target in routes(sources, targets)
            for head in {*sources[source].heads} & {*targets[target].heads}
        ]
        wanted = [(rank, head) for rank, each in enumerate(targets) for head in each.heads]
        assert sorted(written) == wanted


def test_ranks_with_copies_of_a_head_share_the_writing():
    assert routes(shares(4, 1), shares(4, 1)) == [(0, 0), (1, 1), (2, 2), (3, 3)]


@pytest.fixture
def channels():
    return []


@pytest.fixture
def fanout(channels):
    """Two ranks that write to a node of one."""
    rank = SimpleNamespace(open=lambda name, *_: channels.append(name), send_blocks=lambda _: None)
    fanout = ShardedKVSender(lambda: [rank, rank], shares(2, 2), print)
    fanout.open("peer", [SimpleNamespace(spec=spec) for spec in shares(1, 2)])
    fanout.send_blocks([KVTransfer(7, "peer", (0,), (0,), (1,))])
    return fanout


def test_a_peer_is_open_once_every_rank_reaches_it(fanout, channels):
    assert list(fanout.merge_event(ChannelOpened(channels[0], "tcp"))) == []
    assert list(fanout.merge_event(ChannelOpened(channels[1], "shm"))) == [
        ChannelOpened("peer", "shm")
    ]


def test_a_transfer_has_landed_when_its_last_rank_says_so(fanout):
    assert list(fanout.merge_event(TransferDone(7, "shm", (LayerTiming(1, 4),)))) == []
    [whole] = fanout.merge_event(TransferDone(7, "tcp", (LayerTiming(2, 3),)))
    assert whole == TransferDone(7, "tcp", (LayerTiming(2, 4),))


def test_a_failure_is_told_only_when_the_other_ranks_have_stopped_writing(fanout):
    failed = TransferDone(7, "tcp", error="the link is down")
    assert list(fanout.merge_event(failed)) == []
    assert list(fanout.merge_event(TransferDone(7, "tcp"))) == [failed]


@pytest.fixture
def muster(tmp_path):
    return Rendezvous("node", tmp_path / "executor", "token", {"--dtype": "float32"})


def test_a_caller_without_the_token_is_turned_away_and_the_muster_goes_on(muster):
    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(muster.lead, 2, 1234)
        with pytest.raises(BatonError, match="another BATON_CLUSTER_TOKEN"):
            replace(muster, token="other").follow(1)
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(str(muster.place))
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        line, port = muster.follow(1)
        [(other_end, _)] = leading.result()
    other_end.send(Barrier())
    assert (port, line.receive()) == (1234, Barrier())
    other_end.close()
    with pytest.raises(BatonError, match="rank 0 is gone"):
        line.receive()
    line.close()


def test_hosts_that_differ_both_say_how(muster):
    words = "--dtype is float32 on rank 0 and bfloat16 on rank 1"
    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(muster.lead, 2, 1234)
        with pytest.raises(BatonError, match=words):
            replace(muster, terms={"--dtype": "bfloat16"}).follow(1)
        with pytest.raises(BatonError, match=words):
            leading.result()


def test_a_rank_gives_up_on_a_server_that_never_speaks(muster, monkeypatch):
    monkeypatch.setattr("baton.distributed.rendezvous.TURN_S", 1)
    with (
        socket.create_server(str(muster.place), family=socket.AF_UNIX),
        pytest.raises(BatonError, match="is not rank 0"),
    ):
        muster.follow(1)


def test_a_rank_that_is_still_starting_fails_when_rank_0_goes(monkeypatch):
    failures, (ours, theirs) = SimpleQueue(), socket.socketpair()
    monkeypatch.setattr(threading, "excepthook", failures.put)  # which ends a rank's process

    def build():
        theirs.close()
        raise failures.get(timeout=60).exc_value

    line = WorkerChannel(ours, "rank 0")
    with pytest.raises(BatonError, match="rank 0 is gone"):
        WorkerLoop(line, build)
    line.close()


@pytest.mark.parametrize("culprit", range(4))
def test_of_ranks_that_fail_at_once_the_first_gives_the_reason(culprit):
    async def start():
        loop = asyncio.get_running_loop()
        reports = [loop.create_future() for _ in range(4)]
        loop.call_soon(reports[culprit].set_exception, BatonError("too little memory"))
        for report in reports[:culprit] + reports[culprit + 1 :]:
            loop.call_soon(report.set_exception, BatonError("a rank is gone"))
        await until_all(*reports)

    with pytest.raises(BatonError, match="too little memory"):
        asyncio.run(start())


class Sleeper:
    """A worker that is asleep, and has no memory to wake in if it is `cramped`."""

    def __init__(self, cramped):
        self.cramped, self.condition = cramped, WorkerState(INITIAL_WEIGHTS_ID, True, None)

    def run_task(self, desired_state):
        if self.cramped and not desired_state.weights_asleep:
            raise BatonError("too little GPU memory")
        pool = None if desired_state.pool_asleep else (PoolHandle(1, plain_pool(2), ()),)
        self.condition = WorkerState(INITIAL_WEIGHTS_ID, desired_state.weights_asleep, pool)
        return TaskResult()


@pytest.mark.parametrize("cramped", [0, 1])
def test_if_one_rank_cannot_wake_all_sleep_on_and_can_try_again(cramped):
    workers, (ours, theirs) = [Sleeper(rank == cramped) for rank in (0, 1)], socket.socketpair()
    follower = WorkerLoop(WorkerChannel(theirs, "rank 0"), lambda: workers[1])
    threading.Thread(target=follower.run, daemon=True).start()
    executor = Executor(workers[0], [RemoteWorker(WorkerChannel(ours, "rank 1"))])
    asleep = executor.condition
    assert executor.run_task(DesiredState(1)) == WorkerReply(asleep, error="too little GPU memory")
    assert [worker.condition for worker in workers] == [asleep, asleep]
    workers[cramped].cramped = False
    condition, _, error = executor.run_task(DesiredState(2))
    assert (condition.weights_asleep, len(condition.pool), error) == (False, 2, None)

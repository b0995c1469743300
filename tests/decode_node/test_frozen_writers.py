"""Past the quarantine limit, a writer that keeps a GPU pool allocated is killed."""

from dataclasses import replace

import pytest

from baton.core.node import NodeState, ProcessId
from baton.node.events import KillWriter, Restart, Tick
from baton.node.watchdog import DRAIN_LIMIT_S, QUARANTINE_LIMIT_S
from tests.support import fakes
from tests.support.fakes import BLOCK, FakeCluster, FakeNode, answer, expected, request


def with_frozen_writer(monkeypatch, transport="ipc", writer_host="here", prompt=9 * BLOCK):
    def node_info(name, **options):
        host = writer_host if name == "prefill-0" else "here"
        return replace(plain_info(name, **options), ranks=(ProcessId(len(name), 0.0, host),))

    plain_info = fakes.node_info
    monkeypatch.setattr(fakes, "node_info", node_info)
    cluster = FakeCluster([FakeNode(name, (transport,)) for name in ("prefill-0", "decode-0")])
    sequence = cluster.submit(request(prompt, 2))
    cluster.settle(until=lambda: cluster.nodes["prefill-0"].writes)
    cluster.frozen.add("prefill-0")
    cluster.dispatcher.withdraw(sequence)
    cluster.close_stream(("router", "prefill-0"))
    cluster.flush_router()
    cluster.settle()
    return cluster


def recovery_actions(cluster, elapsed_s):
    actions = cluster.nodes["decode-0"].core.handle_events([Tick(elapsed_s)])
    return [action for action in actions if isinstance(action, KillWriter | Restart)]


def test_over_ipc_the_writer_is_killed_and_the_node_keeps_its_pool(monkeypatch):
    cluster = with_frozen_writer(monkeypatch)
    kill = KillWriter("prefill-0", cluster.nodes["prefill-0"].info.ranks)
    assert recovery_actions(cluster, QUARANTINE_LIMIT_S - 1) == []
    assert recovery_actions(cluster, 1) == [kill]
    # While the writer lives, a restart would run out of memory.
    assert recovery_actions(cluster, QUARANTINE_LIMIT_S + DRAIN_LIMIT_S) == [kill]
    status = cluster.nodes["decode-0"].core.status()
    assert (status.state, status.blocks.quarantined) == (NodeState.READY, 9)

    cluster.kill("prefill-0")
    sequence = cluster.submit(request(15 * BLOCK, 2))
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)
    cluster.assert_idle()


@pytest.mark.parametrize(
    ("case", "actions"),
    [
        ({"transport": "shm"}, [Restart()]),
        ({"writer_host": "elsewhere"}, [Restart()]),
        ({"prompt": 8 * BLOCK}, []),
    ],
    ids=["a host pool", "another host", "a small quarantine"],
)
def test_no_other_writer_is_killed(monkeypatch, case, actions):
    assert recovery_actions(with_frozen_writer(monkeypatch, **case), QUARANTINE_LIMIT_S) == actions

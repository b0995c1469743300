"""LoRA adapters on fake nodes: slots, turns, placement, and which versions a node keeps."""

from dataclasses import replace
from itertools import groupby

import pytest

from baton.core.adapters import (
    ALREADY_SENT,
    AdapterCatalog,
    AdapterInfo,
    AdaptersInUse,
    AddAdapter,
    RemoveAdapter,
    WriteAdapter,
)
from baton.core.desired_state import DesiredState
from baton.core.messages import CallReply, Command, CommandType, SetRole, Subscribe
from baton.core.node import NodeRole
from baton.core.role_change import RoleChange
from baton.engine.adapter_slots import MIN_STEP_TOKENS
from baton.node.events import PeerLost, Received, Send, Tick, WorkerTask, WorkerTaskDone
from tests.support.fakes import ROUTER, FakeCluster, FakeNode, answer, expected, request

SLICE_STEPS = 4


def lora_node(name, max_loras=1, **options):
    options = {"blocks": 64, "seqs": 8, "budget": 16, "shares": True} | options
    return FakeNode(
        name, max_loras=max_loras, slice_tokens=SLICE_STEPS * MIN_STEP_TOKENS, **options
    )


def cluster_of(*nodes, adapters="abcd"):
    cluster = FakeCluster([lora_node(each) if isinstance(each, str) else each for each in nodes])
    cluster.store_adapters(adapters)
    cluster.settle()
    return cluster


def assert_answered(cluster, sequences):
    cluster.settle()
    assert [answer(each) for each in sequences] == [expected(each.request) for each in sequences]
    cluster.assert_idle()


def nodes_of(sequence):
    attempt = sequence.record.attempts[-1]
    return attempt.prefill_node, attempt.decode_node


def record_steps(node):
    steps, run = [], node.runner.run
    node.runner.run = lambda step: steps.append(step) or run(step)
    return steps


def test_adapters_and_the_base_share_a_step():
    cluster = cluster_of(node := lora_node("mixed-0", max_loras=2))
    steps = record_steps(node)
    sequences = [cluster.submit(request(3, 20, adapter)) for adapter in ("a", None, "b", "a")]
    assert_answered(cluster, sequences)
    assert len({tuple(answer(each)) for each in sequences}) == 3
    assert any(sorted(step.adapter_slots) == [-1, 0, 0, 1] for step in steps)
    assert sum(len(step.adapter_loads) for step in steps) == 2


def test_more_adapters_than_slots_take_equal_turns_in_order_and_the_base_never_waits():
    cluster = cluster_of(node := lora_node("mixed-0"))
    steps = record_steps(node)
    sequences = [cluster.submit(request(1, 30, adapter)) for adapter in (None, *"abc")]
    for end in [end for end in cluster.inboxes if end[0] == "mixed-0"]:
        while cluster.inboxes[end]:  # all four arrive before a step has finished
            cluster.deliver(end)
    assert_answered(cluster, sequences)
    in_slot, holders = None, []
    for step in steps:
        in_slot = step.adapter_loads[0].digest if step.adapter_loads else in_slot
        holders += [in_slot] * (0 in step.adapter_slots)
    turns = [(digest, len(list(run))) for digest, run in groupby(holders)]
    assert turns[:9] == [(digest, SLICE_STEPS) for digest in "abc" * 3]
    assert all(any(span.row == 0 for span in step.spans) for step in steps[:30])


def test_a_stream_of_requests_for_the_slots_adapter_does_not_starve_another():
    cluster = cluster_of("prefill-0", "decode-0")
    busy = [cluster.submit(request(5, 12, "a"))]
    other = cluster.submit(request(5, 12, "b"))
    while not other.finish_reason:
        busy.append(cluster.submit(request(5, 12, "a", seed=len(busy))))
        cluster.settle(until=lambda: len(busy[-1].tokens) > 3)
        assert len(busy) < 20
    assert_answered(cluster, [*busy, other])


def test_a_sequence_that_waits_for_a_slot_and_one_that_waits_for_blocks_both_finish():
    cluster = cluster_of(node := lora_node("mixed-0", blocks=12))
    sequences = [cluster.submit(request(6, 30, adapter)) for adapter in "abc"]
    sequences += cluster.submit_choices(request(6, 10, "b"), 3)
    assert_answered(cluster, sequences)
    assert node.core.status().preemptions


@pytest.mark.parametrize("host_blocks", [0, 32])
def test_a_prefix_is_shared_only_within_one_version(host_blocks):
    options = {"host_blocks": host_blocks, "blocks": 8 if host_blocks else 64}
    cluster = cluster_of(lora_node("prefill-0", **options), lora_node("decode-0", **options))
    hits = []
    for adapter in ("a", "b", None) * 2:
        assert_answered(cluster, [sequence := cluster.submit(request(21, 3, adapter))])
        hits.append(sequence.cached_tokens)
    assert hits == [0, 0, 0, 20, 20, 20]


def test_slots_are_filled_again_after_a_sleep():
    cluster = cluster_of("prefill-0", "decode-0")
    sequences = [cluster.submit(request(9, 20, adapter)) for adapter in "ab"]
    cluster.settle(until=lambda: len(sequences[0].tokens) > 2)
    cluster.dispatcher.adopt(DesiredState(1, weights_asleep=True, pool_asleep=True))
    cluster.flush_router()
    cluster.settle()
    assert not any(node.worker_state.pool for node in cluster.nodes.values())
    cluster.dispatcher.adopt(DesiredState(2))
    cluster.flush_router()
    assert_answered(cluster, sequences)


@pytest.mark.parametrize("grace_s", [0.0, 30.0])
@pytest.mark.parametrize("changes_role", [False, True])
def test_a_node_drains_while_adapters_wait_for_its_slot(grace_s, changes_role):
    cluster = cluster_of("prefill-0", "decode-0", "decode-1")
    sequences = [cluster.submit(request(9, 20, adapter)) for adapter in "abcdab"]
    drained = cluster.nodes["decode-0"].core
    cluster.settle(until=lambda: drained.status().adapter_slots.waiting)
    assert drained.status().adapter_slots.waiting
    change = RoleChange("nonce", "decode-0", NodeRole.DECODE, NodeRole.PREFILL, "", 0.0)
    call = SetRole(1, change, grace_s) if changes_role else Command(1, CommandType.DRAIN, grace_s)
    cluster.send(ROUTER, "decode-0", [call])
    assert_answered(cluster, sequences)
    assert drained.info.role is (NodeRole.PREFILL if changes_role else NodeRole.DECODE)


def test_a_node_that_lacks_the_adapter_gets_none_of_its_requests():
    plain = [FakeNode(name, blocks=64) for name in ("prefill-0", "decode-0")]
    cluster = cluster_of(*plain, "decode-1", "decode-2", adapters="")
    sequences = [cluster.submit(request(9, 5, "a", seed=seed)) for seed in range(4)]
    assert_answered(cluster, [cluster.submit(request(9, 5))])  # those do not block the queue
    assert not any(each.record.attempts for each in sequences)
    cluster.store_adapters("a", ["decode-2"])
    assert_answered(cluster, sequences)
    assert set(map(nodes_of, sequences)) == {(None, "decode-2")}


def test_requests_go_to_the_nodes_that_have_their_adapter_in_a_slot():
    cluster = cluster_of("prefill-0", "prefill-1", "decode-0", "decode-1")
    sequences = []
    for number, wave in enumerate(["aabb", "b", "b", "abba"]):
        prompt = range(number * 10, number * 10 + 5)  # no prefix is cached
        sequences += [cluster.submit(request(prompt, 5, adapter)) for adapter in wave]
        assert_answered(cluster, sequences)
    assert len({(each.request.adapter, nodes_of(each)) for each in sequences}) == 2
    assert [node.core.status().adapter_slots.loads for node in cluster.nodes.values()] == [1] * 4


def test_a_grant_whose_adapter_was_freed_while_it_waited_is_computed_elsewhere():
    cluster = cluster_of("prefill-0", "decode-0")
    sequence = cluster.submit(request(9, 5, "a"))
    cluster.handle_events("prefill-0", [Received("caller-1", AdaptersInUse())])
    cluster.settle()
    assert not sequence.tokens
    cluster.tick()
    assert_answered(cluster, [sequence])


class Routers:
    """Talks to one node as several routers, and runs its tasks at once."""

    def __init__(self, *names):
        self.node = lora_node("mixed-0")
        for name in names:
            self.send(name, Subscribe())

    def send(self, peer, *messages):
        return self.handle(*(Received(peer, message) for message in messages))

    def handle(self, *events, error=None):
        """Returns the replies to calls, each with its peer."""
        replies = []
        for action in self.node.core.handle_events(events):
            if isinstance(action, WorkerTask):
                if not error or isinstance(action.request, RemoveAdapter):
                    self.node.run_task(action.request)
                replies += self.handle(WorkerTaskDone(action, self.node.worker_state, error=error))
            elif isinstance(action, Send) and isinstance(action.message, CallReply):
                replies.append((action.peer, action.message.error))
        return replies

    def upload(self, digest):
        return self.send("bulk", WriteAdapter(1, digest, 0, b""), AddAdapter(2, digest))


def catalog(number, *digests):
    return AdapterCatalog(number, tuple(AdapterInfo(each, each, "", 4, 1) for each in digests))


def test_a_change_is_confirmed_and_a_version_freed_only_when_every_router_has_moved_on():
    routers = Routers("first", "second", "third")
    routers.upload("old")
    routers.upload("new")
    wait = Command(1, CommandType.WAIT_CATALOG)
    assert routers.send("first", catalog(1, "new"), AdaptersInUse(1), wait) == []
    assert routers.send("second", AdaptersInUse(1, ("old",))) == []
    assert routers.handle(PeerLost("third"), Tick(1.0)) == [("first", None)]
    assert routers.node.host_adapters == {"old", "new"}
    routers.send("second", catalog(0), AdaptersInUse(1))
    assert routers.node.host_adapters == {"new"}
    routers.handle(PeerLost("first"), PeerLost("second"), Tick(1.0))
    assert routers.node.host_adapters == {"new"}


def test_one_stream_at_a_time_writes_an_archive():
    routers, write = Routers(), WriteAdapter(1, "a", 0, b"")
    assert routers.send("first", write) == [("first", None)]
    assert routers.send("second", write) == [("second", ALREADY_SENT)]
    routers.handle(PeerLost("first"))
    [(_, error)] = routers.send("second", replace(write, offset=1))
    assert "start of the archive" in error
    routers.send("second", write)
    assert routers.handle(Received("second", AddAdapter(2, "a")), error="no") == [("second", "no")]
    assert routers.upload("a") == [("bulk", None)] * 2
    assert routers.send("second", write) == [("second", ALREADY_SENT)]

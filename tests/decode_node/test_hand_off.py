"""The hand-off between both roles, with the test choosing when each message and write lands."""

import pytest

from baton.core.kv_transfer import TransferDone, TransferTimedOut
from baton.core.liveness import STALL_AFTER_S
from baton.core.messages import Ended, Submit
from baton.core.node import NodeState
from baton.core.request import FinishReason
from baton.node.events import Received, Send
from baton.node.watchdog import DRAIN_LIMIT_S, QUARANTINE_LIMIT_S
from decode_node.role import GRANT_TIMEOUT_S
from tests.support.fakes import BLOCK, LAYOUT, FakeCluster, FakeNode, answer, expected, request


@pytest.fixture
def cluster():
    return FakeCluster([FakeNode("prefill-0"), FakeNode("decode-0")])


def blocks(cluster, name):
    return cluster.nodes[name].pool.counts()


def stop_mid_transfer(cluster, wanted):
    """Freezes the prefill node with a write to the decode node's pool still to come."""
    sequence = cluster.submit(wanted)
    cluster.settle(until=lambda: cluster.nodes["prefill-0"].writes)
    cluster.frozen.add("prefill-0")
    return sequence


@pytest.mark.parametrize("prompt", [1, BLOCK - 1, BLOCK, BLOCK + 1, 6 * BLOCK + 1])
@pytest.mark.parametrize("max_tokens", [1, 2, 9])
def test_the_decode_node_computes_none_of_the_prompt(cluster, prompt, max_tokens):
    sequence = cluster.submit(request(prompt, max_tokens))
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)
    assert cluster.nodes["prefill-0"].scheduler.stats().computed_tokens == prompt
    assert cluster.nodes["decode-0"].scheduler.stats().computed_tokens == max_tokens - 1
    [attempt] = sequence.record.attempts
    assert attempt.decode_computed_prompt_tokens == 0
    assert attempt.transfer.sent_bytes == LAYOUT.blocks_for(prompt) * LAYOUT.block_bytes()
    cluster.assert_idle()


def test_the_first_token_may_be_the_end(cluster):
    [first] = expected(request(5, 1))
    sequence = cluster.submit(request(5, 9, stop_token_ids=(first,)))
    cluster.settle()
    assert (answer(sequence), sequence.finish_reason) == ([first], FinishReason.STOP)
    cluster.assert_idle()


def test_a_request_as_large_as_the_pool_is_served(cluster):
    sequence = cluster.submit(request(16 * BLOCK - 1, 1))
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)


def test_the_commit_waits_for_the_last_write(cluster):
    sequence = cluster.submit(request(5, 3))
    cluster.settle(until=lambda: cluster.nodes["prefill-0"].launched)
    cluster.compute("prefill-0")
    assert blocks(cluster, "prefill-0").held == 2
    cluster.frozen.add("prefill-0")
    cluster.settle()
    assert answer(sequence) == []


def test_a_late_write_lands_in_quarantine_and_changes_no_answer(cluster):
    left = stop_mid_transfer(cluster, request(10, 3))
    cluster.dispatcher.withdraw(left)
    cluster.close_stream(("router", "prefill-0"))
    cluster.deliver(("router", "prefill-0"))
    others = [cluster.submit(request(9, 30, seed=seed)) for seed in range(3)]
    cluster.settle(until=lambda: others[0].tokens)
    cluster.tick(10 * GRANT_TIMEOUT_S)
    assert blocks(cluster, "decode-0").quarantined == 3

    cluster.write("prefill-0")
    cluster.frozen.clear()
    cluster.settle()
    assert [answer(sequence) for sequence in others] == [
        expected(sequence.request) for sequence in others
    ]
    cluster.assert_idle()


def test_a_closed_stream_does_not_end_a_quarantine_but_a_new_one_can(cluster):
    sequence = stop_mid_transfer(cluster, request(10, 3))
    cluster.close_stream(("decode-0", "prefill-0"))
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)
    assert [attempt.prefill_node for attempt in sequence.record.attempts] == ["prefill-0", None]
    assert blocks(cluster, "decode-0").quarantined == 3
    cluster.frozen.clear()
    cluster.tick()
    cluster.settle()
    cluster.assert_idle()


def test_the_writers_exit_ends_a_quarantine(cluster):
    sequence = stop_mid_transfer(cluster, request(10, 3))
    cluster.kill("prefill-0")
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)
    cluster.assert_idle()


def test_a_grant_has_a_deadline(cluster):
    sequence = stop_mid_transfer(cluster, request(10, 3))
    cluster.tick(GRANT_TIMEOUT_S)
    cluster.settle()
    assert "no commit within" in sequence.record.attempts[0].error
    assert answer(sequence) == expected(sequence.request)


def test_a_failed_write_is_never_committed(cluster):
    sequence = stop_mid_transfer(cluster, request(5, 3))
    transfer, _ = cluster.nodes["prefill-0"].writes.popleft()
    cluster.frozen.clear()
    cluster.handle_events("prefill-0", [TransferDone(transfer.number, error="the link is down")])
    cluster.settle()
    assert sequence.record.attempts[0].error == "the link is down"
    assert answer(sequence) == expected(sequence.request)
    cluster.assert_idle()


@pytest.mark.parametrize("transports", [("gated",), ("mapped", "gated")])
def test_a_writer_that_can_be_cut_off_needs_no_quarantine(transports):
    cluster = FakeCluster([FakeNode(name, transports) for name in ("prefill-0", "decode-0")])
    sequence = stop_mid_transfer(cluster, request(10, 30))
    cluster.close_stream(("decode-0", "prefill-0"))
    cluster.settle(until=lambda: sequence.tokens)
    assert blocks(cluster, "decode-0").quarantined == 0
    cluster.frozen.clear()
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)


def test_on_a_new_stream_a_writer_may_again_take_a_transport_that_cannot_be_cut_off():
    cluster = FakeCluster(
        [FakeNode(name, ("mapped", "gated")) for name in ("prefill-0", "decode-0")]
    )
    cluster.nodes["prefill-0"].transport = "mapped"
    cluster.close_stream(("decode-0", "prefill-0"))
    cluster.settle()
    cluster.dispatcher.withdraw(stop_mid_transfer(cluster, request(10, 3)))
    cluster.flush_router()
    cluster.settle()
    assert blocks(cluster, "decode-0").quarantined == 3


def test_a_submission_that_the_model_could_not_take_ends_with_an_error(cluster):
    actions = cluster.nodes["decode-0"].core.handle_events(
        [Received("peer", Submit(1, request([100], 2)))]
    )
    assert Send("peer", Ended(1, error="token id 100 is outside a vocabulary of 100")) in actions


def test_a_stuck_write_frees_the_request_and_not_its_blocks(cluster):
    sequence = stop_mid_transfer(cluster, request(5, 3))
    stuck = cluster.nodes["prefill-0"].writes.popleft()
    cluster.frozen.clear()
    cluster.handle_events(
        "prefill-0", [TransferTimedOut(stuck[0].number, "it neither fails nor ends")]
    )
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)
    assert (blocks(cluster, "decode-0").quarantined, blocks(cluster, "prefill-0").held) == (2, 2)
    cluster.nodes["prefill-0"].writes.append(stuck)
    cluster.settle()
    cluster.assert_idle()


def test_a_request_that_waits_on_a_quarantine_holds_up_no_other(cluster):
    large = stop_mid_transfer(cluster, request(12 * BLOCK, 2))
    cluster.close_stream(("router", "prefill-0"))
    small = cluster.submit(request(3, 2))
    cluster.settle()
    assert (answer(large), answer(small)) == ([], expected(small.request))


@pytest.mark.parametrize(("prompt", "is_over_limit"), [(8 * BLOCK, False), (9 * BLOCK, True)])
def test_past_the_quarantine_limit_a_node_drains_and_restarts(cluster, prompt, is_over_limit):
    node = cluster.nodes["decode-0"]
    cluster.dispatcher.withdraw(stop_mid_transfer(cluster, request(prompt, 2)))
    cluster.close_stream(("router", "prefill-0"))
    running = cluster.submit(request(3, 20))
    cluster.settle(until=lambda: node.scheduler.running)
    cluster.tick(QUARANTINE_LIMIT_S + DRAIN_LIMIT_S / 2)
    assert (node.core.status().state is NodeState.DRAINING) == is_over_limit
    assert not node.wants_restart
    cluster.settle()
    assert (answer(running), node.wants_restart) == (expected(running.request), is_over_limit)


def test_a_node_aborts_the_requests_of_a_router_that_is_gone(cluster):
    running = cluster.submit(request(5, 40))
    cluster.settle(until=lambda: running.tokens)
    stop_mid_transfer(cluster, request(10, 3))
    cluster.close_stream(("router", "decode-0"))
    cluster.frozen.clear()
    cluster.settle()
    assert cluster.nodes["decode-0"].scheduler.stats().computed_tokens < 20
    cluster.assert_idle()


def test_unequal_fingerprints_are_never_paired(caplog):
    cluster = FakeCluster([FakeNode("prefill-0", dtype="bfloat16"), FakeNode("decode-0")])
    sequence = cluster.submit(request(5, 2))
    cluster.settle()
    assert [attempt.prefill_node for attempt in sequence.record.attempts] == [None]
    assert "decode-0 cannot use prefill-0: fingerprints differ in dtype" in caplog.text


def test_a_node_with_work_and_no_progress_reports_that_it_is_stalled(cluster):
    node = cluster.nodes["prefill-0"]
    cluster.tick(2 * STALL_AFTER_S)
    assert node.core.status().state is NodeState.READY
    cluster.submit(request(5, 2))
    cluster.settle(until=lambda: node.launched)
    cluster.tick(2 * STALL_AFTER_S)
    assert node.core.status().state is NodeState.STALLED
    cluster.settle()
    assert node.core.status().state is NodeState.READY


def test_hand_offs_that_overlap_keep_one_copy_of_their_shared_prefix():
    cluster = FakeCluster([FakeNode("prefill-0"), FakeNode("decode-0", shares=True)])
    prefix, scheduler = list(range(1, 3 * BLOCK + 1)), cluster.nodes["decode-0"].scheduler
    sequences = [cluster.submit(request([*prefix, last], 9)) for last in (40, 41)]
    cluster.frozen.add("prefill-0")
    cluster.settle()
    assert blocks(cluster, "decode-0").held >= 2 * 4
    cluster.frozen.clear()
    cluster.settle(until=lambda: len(scheduler.running) == 2)
    first, second = (sequence.block_table.groups[0].blocks for sequence in scheduler.running)
    assert first[:3] == second[:3]
    assert first[3] != second[3]
    cluster.settle()
    assert [answer(each) for each in sequences] == [expected(each.request) for each in sequences]
    cluster.assert_idle()

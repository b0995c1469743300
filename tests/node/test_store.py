"""What a node loads from the KV store and writes to it, on a fake cluster."""

from dataclasses import replace

import pytest

from baton.core.desired_state import WeightsInfo
from baton.core.kv_sources import DEFAULT_LOAD_TIMEOUT_S
from baton.core.kv_store import LAST_WRITES_S, StoreOp
from baton.core.messages import Command, CommandType
from baton.core.weight_updates import LoadWeights
from tests.node.test_non_finite_steps import POISON, SpreadingRunner
from tests.node.test_reconciler import ASLEEP, converge, send
from tests.support.fake_store import StoringCluster
from tests.support.fakes import (
    LAYOUT,
    STATE_LAYOUTS,
    WINDOW_LAYOUTS,
    FakeNode,
    answer,
    expected,
    request,
)

NODE = "mixed-0"
LAYOUTS = {"full": LAYOUT, **WINDOW_LAYOUTS, **STATE_LAYOUTS}


def start(entries=None, names=NODE, **options):
    options = {"shares": True, "store_ranks": 2, "blocks": 120, **options}
    return StoringCluster([FakeNode(name, **options) for name in names.split()], entries)


def run(cluster, wanted, weights_id=""):
    sequence = cluster.submit(wanted)
    cluster.settle()
    assert answer(sequence) == expected(wanted, weights_id)
    return sequence


def filled(prompt=30):
    run(cluster := start(), request(prompt, 1))
    return cluster.entries


def has_call(cluster, op):
    return lambda: any(call.command.op is op for call in cluster.calls[NODE])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_restarted_cluster_loads_a_prompt_and_its_answer(layout):
    first = start(names="prefill-0 decode-0", layout=layout)
    said = answer(run(first, request(21, 14)))
    second = start(first.entries, "prefill-0 decode-0", layout=layout)
    sequence = run(second, request([*range(1, 22), *said, *[5] * 9], 3))
    assert sequence.hits.store == sequence.hits.total == 32
    first.assert_idle()
    second.assert_idle()


def test_nothing_crosses_a_salt_an_adapter_a_checkpoint_or_an_update():
    entries, same = filled(), request(30, 2)
    assert run(start(dict(entries)), same).hits.store == 28
    assert not run(start(dict(entries)), replace(same, cache_salt="other")).hits.total
    assert not run(start(dict(entries), checkpoint="other"), same).hits.total

    cluster = start(dict(entries), max_loras=1)
    cluster.store_adapters(["a"])
    assert not run(cluster, request(30, 2, "a")).hits.total
    converge(cluster, weights=WeightsInfo("new", "1"))
    send(cluster, LoadWeights(0, WeightsInfo("new", "1")))
    assert not run(cluster, same, "new").hits.total


def test_a_block_that_one_rank_cannot_read_is_computed_and_written_again():
    cluster = start(entries := filled())
    sequence = cluster.submit(wanted := request(30, 2))
    cluster.settle(until=has_call(cluster, StoreOp.READ))
    del entries[lost := (cluster.calls[NODE][0].command.keys[3], 1)]
    cluster.settle()
    assert answer(sequence) == expected(wanted)
    assert sequence.hits.store == 12
    assert lost in entries


def test_blocks_that_the_store_has_evicted_are_written_again_at_their_next_use():
    run(cluster := start(), request(30, 1))
    cluster.entries.clear()
    assert run(cluster, request(40, 1)).hits.device == 28
    assert run(start(cluster.entries), request(40, 1)).hits.store == 36


def test_a_block_is_not_written_before_it_is_back_from_the_host_tier():
    cluster = start(blocks=16, host_blocks=32)
    for first in (1, 2, 3, 4):
        run(cluster, request(range(first, first + 30), 1))
    cluster.entries.clear()
    sequence = cluster.submit(request(30, 1))
    while moves := [
        each for each in cluster.next_events() if each[0] in (cluster.deliver, cluster.use_store)
    ]:
        moves[0][0](moves[0][1])
    assert cluster.store_status(NODE).pending_blocks
    assert not cluster.entries
    cluster.settle()
    assert sequence.hits.host == 28
    assert run(start(cluster.entries), request(30, 1)).hits.store == 28


def test_a_hung_read_holds_up_no_other_stream_and_ends_at_its_deadline():
    cluster = start(filled())
    running = cluster.submit(request([9, 9], 40))
    cluster.settle(until=lambda: running.tokens)
    waiting = cluster.submit(wanted := request(30, 2))
    cluster.settle(until=has_call(cluster, StoreOp.READ))
    cluster.hung.add(NODE)
    assert not running.finish_reason
    cluster.settle()
    assert answer(running) == expected(running.request)
    assert not waiting.tokens
    cluster.tick(DEFAULT_LOAD_TIMEOUT_S + 1)
    cluster.settle()
    assert answer(waiting) == expected(wanted)
    assert not cluster.nodes[NODE].pool.counts().held


def test_hung_writes_hold_no_block_and_are_dropped_and_counted():
    cluster = start(blocks=16)
    cluster.choose_sources = lambda *_: ()
    cluster.submit(request(30, 1))
    cluster.settle(until=has_call(cluster, StoreOp.WRITE))
    cluster.hung.add(NODE)
    for first in range(2, 12):
        run(cluster, request(range(first, first + 30), 1))
        assert not cluster.nodes[NODE].pool.counts().held
        assert cluster.store_status(NODE).pending_blocks <= 2 * 16
    converge(cluster, **ASLEEP)

    cluster.hung.clear()
    cluster.settle()
    status = cluster.store_status(NODE)
    assert status.written_blocks == len(cluster.entries) / 2
    assert status.written_blocks + status.dropped_blocks == 11 * 7


@pytest.mark.parametrize("hangs", [False, True])
def test_a_leaving_node_waits_for_its_writes_but_not_for_ever(hangs):
    cluster = start()
    cluster.submit(request(30, 1))
    cluster.settle(until=has_call(cluster, StoreOp.TOUCH))
    cluster.hung.add(NODE)
    send(cluster, Command(1, CommandType.LEAVE, 30))
    cluster.settle()
    node = cluster.nodes[NODE]
    assert not node.wants_exit
    cluster.tick(LAST_WRITES_S) if hangs else cluster.hung.clear()
    cluster.settle(until=lambda: node.wants_exit)
    assert node.wants_exit
    assert len(cluster.entries) == (0 if hangs else 2 * 7)


def test_a_reset_empties_the_store_of_writes_in_flight_too_or_says_that_it_could_not():
    cluster = start()
    cluster.submit(request(30, 1))
    cluster.settle(until=has_call(cluster, StoreOp.WRITE))
    cluster.hung.add(NODE)
    cluster.settle()
    for number in (1, 2):
        send(cluster, Command(number, CommandType.RESET_CACHE))
        cluster.settle()
        assert (NODE, number) not in cluster.answers
        cluster.fail_calls(NODE, 1) if number == 1 else cluster.hung.clear()
    cluster.settle()
    assert "not the KV store: it is down" in cluster.answers[NODE, 1]
    assert cluster.answers[NODE, 2] is None
    assert not cluster.entries


def test_the_blocks_of_a_request_that_computed_nan_leave_the_store():
    cluster = start()
    cluster.nodes[NODE].runner = SpreadingRunner()
    run(cluster, request(13, 1))
    assert len(cluster.entries) == 2 * 3
    poisoned = cluster.submit(request([*range(1, 19), POISON, 1, 2], 1))
    cluster.settle()
    assert poisoned.error.status == 500
    assert not cluster.entries


def test_nan_that_an_aborted_request_left_in_the_store_fails_no_other_request():
    class ReadsNaN(SpreadingRunner):
        """Every block that it has not computed itself is spoiled."""

        def __init__(self):
            super().__init__()
            self._spoiled = {(block, slot) for block in range(120) for slot in range(4)}

    cluster = start(filled())
    cluster.nodes[NODE].runner = ReadsNaN()
    sequence = run(cluster, request(30, 2))
    assert len(sequence.record.attempts) == 2
    cluster.assert_idle()


def test_nan_leaves_the_store_although_the_pool_has_evicted_its_blocks():
    cluster = start(layout=LAYOUTS["only-windows"], blocks=8, budget=4)
    runner = cluster.nodes[NODE].runner
    sound = runner.run

    def fail_at_the_end(step):
        failed = frozenset(index for index, span in enumerate(step.spans) if span.samples)
        return sound(step)._replace(non_finite=failed)

    runner.run = fail_at_the_end
    poisoned = cluster.submit(request(45, 1))
    serve_the_store_first(cluster)
    assert poisoned.error.status == 500
    assert cluster.store_status(NODE).written_blocks
    assert not cluster.entries


def serve_the_store_first(cluster, until=lambda: False):
    """Runs the cluster with a store that is faster than a step, and with no tick."""
    while not until() and (moves := cluster.next_events()):
        move, argument = max(moves, key=lambda each: each[0] == cluster.use_store)
        move(argument)


def test_a_full_node_writes_an_answer_as_it_grows_since_the_next_request_may_evict_it():
    cluster = start(names="prefill-0 decode-0", blocks=64, budget=32)
    running = cluster.submit(request([1] * 132, 28))
    serve_the_store_first(cluster, until=lambda: len(running.tokens) >= 22)
    assert not running.finish_reason
    assert len(cluster.entries) / 2 >= (132 + 20) // 4


@pytest.mark.parametrize("op", [StoreOp.FIND, StoreOp.READ, None])
def test_no_load_around_a_reset_brings_the_old_entries_back(op):
    cluster = start(filled())
    if op:
        sequence = cluster.submit(request(30, 2))
        cluster.settle(until=has_call(cluster, op))
    cluster.hung.add(NODE)
    send(cluster, Command(1, CommandType.RESET_CACHE))
    cluster.settle()
    if not op:
        sequence = cluster.submit(request(30, 2))
        cluster.settle()
    assert answer(sequence) == expected(request(30, 2))
    assert not sequence.hits.store
    cluster.hung.clear()
    cluster.settle()
    cluster.assert_idle()


def test_the_router_hears_of_the_tokens_that_a_node_is_reading():
    cluster = start(filled())
    [view] = cluster.dispatcher.nodes.values()
    cluster.submit(request(40, 2))
    cluster.settle(until=has_call(cluster, StoreOp.READ))
    cluster.hung.add(NODE)
    cluster.settle()
    assert view.status.store.loading_tokens == 28
    cluster.hung.clear()
    cluster.settle()
    assert view.status.store.loading_tokens == 0


def test_a_hung_read_of_a_long_prompt_keeps_no_new_request_from_its_node():
    cluster = start(filled(60))
    cluster.submit(request(60, 2))
    cluster.settle(until=has_call(cluster, StoreOp.READ))
    cluster.hung.add(NODE)
    cluster.settle()
    run(cluster, request([9, 9], 4))

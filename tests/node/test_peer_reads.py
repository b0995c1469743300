"""A node reads the KV that another has cached, with the test choosing when each write lands."""

from dataclasses import replace
from itertools import count

import pytest

from baton.core.desired_state import DesiredState
from baton.core.kv_sources import PrefixSource, WantedPrefix
from baton.core.messages import (
    Command,
    CommandType,
    GrantDrained,
    GrantId,
    ReadCommit,
    ReadGrant,
    RegisterPool,
    Revoke,
    Submit,
)
from baton.engine.step import StepTiming
from baton.kv_cache import reads
from baton.node.events import Received, Send, SendBlocks, StepDone
from tests.support.fakes import (
    LAYOUT,
    STATE_LAYOUTS,
    WINDOW_LAYOUTS,
    FakeNode,
    answer,
    expected,
    request,
)
from tests.support.peer_reads import ReadingCluster

LAYOUTS = {"full": LAYOUT, **WINDOW_LAYOUTS, **STATE_LAYOUTS}
SOURCE, READER = "mixed-0", "mixed-1"
PROMPT = list(range(1, 34))  # a state is saved after 24 of its tokens
TIMEOUT_S = 5.0


class Pair(ReadingCluster):
    """Two mixed nodes. The router gives requests to `READER`, which reads them from `SOURCE`."""

    def __init__(self, layout=LAYOUT, source=None, **options):
        blocks = layout.peak_blocks(200, 200) + 4 * layout.sequence_state_blocks
        options = {"shares": True, "blocks": blocks, "layout": layout} | options
        nodes = [FakeNode(SOURCE, **options | (source or {})), FakeNode(READER, **options)]
        super().__init__(nodes, lambda *_: [PrefixSource(SOURCE, 1000, TIMEOUT_S)])
        self.source, self.reader = nodes
        self._attempts = count(1)
        self.close_stream(("router", SOURCE))
        self.settle()

    def give_to_source(self, wanted):
        self.handle_events(SOURCE, [Received("other", Submit(next(self._attempts), wanted))])

    def warm(self, *prompts):
        """Has the source compute these prompts."""
        for prompt in prompts:
            self.give_to_source(request(prompt, 1))
            self.settle()
        return self

    def run(self, *requests):
        sequences = list(map(self.submit, requests))
        self.settle()
        self.check(*sequences)
        return sequences

    def check(self, *sequences):
        assert list(map(answer, sequences)) == [expected(each.request) for each in sequences]
        self.assert_idle()

    def freeze_source_in_a_read(self, wanted):
        sequence = self.submit(wanted)
        self.settle(until=lambda: self.source.reads)
        self.frozen.add(SOURCE)
        return sequence

    def pass_deadline(self):
        self.tick(TIMEOUT_S + 1)
        self.settle()


def computed(node):
    return node.scheduler.stats().computed_tokens


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("transport", ["mapped", "gated"])
def test_a_node_computes_only_what_its_peer_lacks(layout, transport):
    pair = Pair(layout, transports=(transport,)).warm(PROMPT)
    [sequence] = pair.run(request([*PROMPT, 7, 7, 7], 1))
    shared = 24 if layout.state_groups else 32
    assert (sequence.hits.peer, sequence.hits.device) == (shared, 0)
    assert computed(pair.reader) == 36 - shared
    status = pair.reader.core.status()
    assert (status.peer_hit_tokens, status.hit_tokens, status.failed_loads) == (shared, 0, 0)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_source_that_has_less_than_was_asked_for_sends_what_it_has(layout):
    pair = Pair(layout).warm(PROMPT[:25])
    [sequence] = pair.run(request([*PROMPT, *PROMPT], 3))
    assert sequence.hits.peer == (16 if layout.state_groups else 24)


def test_a_source_that_has_nothing_or_is_unknown_only_leaves_the_prompt_to_compute():
    pair = Pair()
    pair.choose_sources = lambda *_: [PrefixSource(name, 99) for name in ("gone", READER, SOURCE)]
    [sequence] = pair.run(request(PROMPT, 3))
    assert (sequence.hits.total, pair.blocks_read) == (0, 0)


def test_only_the_named_tokens_after_the_readers_own_hit_are_read():
    pair = Pair()
    pair.run(request(PROMPT[:9], 1))
    pair.warm(PROMPT).choose_sources = lambda *_: [PrefixSource(SOURCE, 27)]
    [sequence] = pair.run(request(PROMPT, 3))
    assert (sequence.hits.device, sequence.hits.peer, pair.blocks_read) == (8, 16, 4)


def test_a_reader_that_has_the_attention_blocks_reads_only_the_state():
    layout = STATE_LAYOUTS["states-and-full"]
    pair = Pair(layout)
    pair.run(request([*PROMPT, *PROMPT], 1))
    [sequence] = pair.warm(PROMPT).run(request([*PROMPT, 7], 2))
    assert (sequence.hits.total, pair.blocks_read) == (24, layout.state_blocks)


def test_each_source_in_turn_extends_the_prefix():
    names = ["prefill-0", "decode-0", "decode-1"]
    cluster = ReadingCluster([FakeNode(name, shares=True) for name in names], lambda *_: [])
    for attempt, (name, length) in enumerate([("decode-0", 13), ("decode-1", 25)]):
        cluster.handle_events(name, [Received("other", Submit(attempt, request(length, 1)))])
    cluster.settle()
    cluster.choose_sources = lambda *_: [PrefixSource(name, 99) for name in names]
    sequence = cluster.submit(request(50, 3))
    cluster.settle()
    assert answer(sequence) == expected(sequence.request)
    assert sequence.record.attempts[0].transfer
    assert (sequence.hits.peer, cluster.blocks_read) == (24, 6)
    cluster.assert_idle()


def test_another_salt_reads_nothing():
    pair = Pair().warm(PROMPT)
    [sequence] = pair.run(replace(request(PROMPT, 3), cache_salt="other"))
    assert (sequence.hits.total, pair.blocks_read) == (0, 0)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_sources_host_tier_is_read_in_batches_that_no_step_waits_for(layout, monkeypatch):
    monkeypatch.setattr(reads, "MAX_STAGING_BLOCKS", 3)
    pair = Pair(layout, source={"host_blocks": 1000}).warm(PROMPT)
    on_device = set(pair.source.pool.by_hash)
    pair.warm(*([first] * 60 for first in range(50, 60)))
    assert on_device.isdisjoint(pair.source.pool.by_hash)

    pair.give_to_source(request([99], 2))
    pair.settle(until=lambda: not pair.source.swaps)
    sequence = pair.submit(request([*PROMPT, 7], 2))
    pair.settle(until=lambda: any(swap.loads for swap in pair.source.swaps))
    assert not pair.source.scheduler.kv_cache.take_step_work()[1]
    assert len(pair.source.swaps[-1].loads) <= 3
    pair.settle()
    pair.check(sequence)
    assert sequence.hits.peer == (24 if layout.state_groups else 32)


def test_a_read_lands_only_after_the_reader_has_saved_what_it_evicts():
    pair = Pair(blocks=13, host_blocks=50).warm(PROMPT)
    pair.choose_sources, sources = (lambda *_: []), pair.choose_sources
    [evicted] = pair.run(request(range(50, 95), 1))
    pair.choose_sources = sources
    pair.handle_events(READER, [Received("other", Submit(99, request([9], 6)))])
    sequence = pair.submit(request(PROMPT, 1))
    while moves := [each for each in pair.next_events() if each[0] != pair.swap]:
        moves[0][0](moves[0][1])
    assert pair.reader.swaps  # and the other request has run to its end beside them
    assert not pair.reader.scheduler.running
    assert not pair.blocks_read
    pair.settle()
    [again] = pair.run(evicted.request)
    assert (sequence.hits.peer, again.hits.total) == (32, 44)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_requests_that_arrive_together_read_their_prefix_once(layout):
    alone, together = (Pair(layout).warm(PROMPT) for _ in range(2))
    alone.run(request([*PROMPT, 0], 2))
    sequences = together.run(*(request([*PROMPT, last], 2) for last in range(3)))
    assert together.blocks_read == alone.blocks_read
    assert {each.hits.total for each in sequences} == {24 if layout.state_groups else 32}


def test_a_shared_read_outlives_the_request_that_started_it():
    pair = Pair().warm(PROMPT)
    first = pair.freeze_source_in_a_read(request(PROMPT, 2))
    second = pair.submit(request([*PROMPT, 7], 2))
    pair.settle()
    pair.dispatcher.withdraw(first)
    pair.flush_router()
    pair.settle()
    pair.tick()
    pair.frozen.clear()
    pair.settle()
    pair.check(second)
    assert (second.hits.total, pair.blocks_read) == (32, 8)


def test_other_requests_run_on_both_nodes_while_a_read_waits():
    pair = Pair().warm(PROMPT)
    waiting = pair.submit(request(PROMPT, 2))
    pair.settle(until=lambda: pair.source.reads)
    write, before = pair.source.reads.pop(), computed(pair.source)
    for name in pair.nodes:
        pair.handle_events(name, [Received("other", Submit(99, request([9], 5)))])
    pair.settle()
    assert (computed(pair.source), computed(pair.reader), answer(waiting)) == (before + 5, 5, [])
    assert pair.reader.core.status().backlog_tokens == 0
    pair.source.reads.append(write)
    pair.settle()
    pair.check(waiting)


@pytest.mark.parametrize(("transport", "quarantined"), [("mapped", 8), ("gated", 0)])
def test_a_late_read_is_computed_and_its_writes_change_no_answer(transport, quarantined):
    pair = Pair(blocks=24, transports=(transport,)).warm(PROMPT)
    late = pair.freeze_source_in_a_read(request(PROMPT, 2))
    pair.tick(TIMEOUT_S)
    pair.settle()
    assert answer(late) == []
    pair.pass_deadline()
    assert (answer(late), late.hits.total) == (expected(late.request), 0)
    status = pair.reader.core.status()
    assert (status.blocks.quarantined, status.failed_loads) == (quarantined, 1)

    pair.choose_sources = lambda *_: []
    other = pair.submit(request(range(40, 90), 14))  # it takes all but the quarantined blocks
    pair.settle(until=lambda: other.tokens)
    pair.frozen.clear()
    pair.serve_read(SOURCE)
    pair.settle()
    pair.check(other)


def test_a_source_that_has_not_confirmed_a_revoke_gets_no_further_blocks():
    pair = Pair().warm(PROMPT, range(40, 60))
    pair.freeze_source_in_a_read(request(PROMPT, 2))
    pair.pass_deadline()
    sequence = pair.submit(request(range(40, 60), 2))
    pair.settle()
    assert answer(sequence) == expected(sequence.request)
    assert pair.reader.pool.counts().quarantined == 8


def test_a_request_that_the_quarantine_leaves_no_room_for_goes_back_to_the_router():
    pair = Pair(blocks=12).warm(PROMPT)
    sequence = pair.freeze_source_in_a_read(request(PROMPT, 2))
    pair.pass_deadline()
    assert "quarantine" in sequence.record.attempts[0].error
    short = pair.submit(request(3, 2))
    pair.frozen.clear()
    pair.settle()
    pair.check(sequence, short)


def test_a_grant_that_the_quarantine_leaves_no_room_for_does_not_block_the_prefill_queue():
    nodes = [FakeNode("prefill-0", shares=True, blocks=16), FakeNode("decode-0", blocks=40)]
    cluster = ReadingCluster([*nodes, source := FakeNode("decode-1", shares=True)], lambda *_: [])
    cluster.close_stream(("router", "decode-1"))
    cluster.handle_events("decode-1", [Received("other", Submit(1, request(25, 1)))])
    cluster.settle()
    cluster.choose_sources = lambda *_: [PrefixSource("decode-1", 99, TIMEOUT_S)]
    cluster.submit(request(25, 1))
    cluster.settle(until=lambda: source.reads)
    cluster.frozen.add("decode-1")
    cluster.choose_sources = lambda *_: []
    cluster.tick(TIMEOUT_S + 1)
    cluster.settle()
    assert nodes[0].pool.counts().quarantined == 6

    long, short = (cluster.submit(request(range(40, end), 2)) for end in (90, 45))
    cluster.settle()
    cluster.tick()
    cluster.settle()
    assert [answer(long), answer(short)] == [expected(long.request), expected(short.request)]
    assert "quarantine" in long.record.attempts[0].error
    assert [bool(attempt.transfer) for attempt in short.record.attempts] == [True]


def test_a_source_that_has_left_unseen_on_another_host_keeps_no_block_in_quarantine():
    pair = Pair().warm(PROMPT)
    pair.exit_watchers.clear()
    pair.kill(SOURCE)
    pair.settle()
    pair.run(request(PROMPT, 2), request(range(50, 70), 2))


def test_a_source_whose_stream_has_closed_is_read_on_a_new_one():
    pair = Pair().warm(PROMPT)
    pair.close_stream((READER, SOURCE))
    pair.settle()
    [sequence] = pair.run(request(PROMPT, 2))
    assert sequence.hits.peer == 32


def test_two_full_nodes_that_read_from_each_other_both_finish():
    pair = Pair(blocks=12)
    pair.choose_sources = lambda *_: []
    pair.warm(range(1, 14)).run(request(range(50, 63), 1))
    theirs = Submit(99, request(range(50, 83), 1), sources=(PrefixSource(READER, 99),))
    pair.handle_events(SOURCE, [Received("other", theirs)])
    pair.choose_sources = lambda *_: [PrefixSource(SOURCE, 99)]
    [ours] = pair.run(request(PROMPT, 1))
    assert ours.hits.peer == pair.source.core.status().peer_hit_tokens == 12


def test_a_read_leaves_the_sources_running_sequences_room_to_grow():
    pair = Pair(source={"blocks": 10}).warm(PROMPT)
    pair.give_to_source(request([9], 12))
    sequence = pair.submit(request(PROMPT, 1))
    while not pair.source.reads:
        pair.deliver(next(end for end, inbox in pair.inboxes.items() if inbox))
    assert pair.source.pool.available == 1
    pair.settle()
    pair.check(sequence)
    assert sequence.hits.peer == 28


def start_read_of_a_running_prompt(pair):
    """Returns the reader's sequence, once the source has its read and has run no step yet."""
    pair.give_to_source(request(PROMPT, 1))
    sequence = pair.submit(request(PROMPT, 2))
    while ends := [end for end, inbox in pair.inboxes.items() if inbox]:
        pair.deliver(ends[0])
    return sequence


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_blocks_that_a_step_is_still_writing_are_sent_after_it(layout):
    pair = Pair(layout, budget=64)
    sequence = start_read_of_a_running_prompt(pair)
    assert not pair.source.reads
    pair.settle()
    pair.check(sequence)
    assert sequence.hits.peer


def test_a_read_of_other_blocks_does_not_wait_for_the_steps_in_flight():
    pair = Pair().warm(PROMPT)
    pair.give_to_source(request(range(50, 90), 1))
    pair.submit(request(PROMPT, 2))
    while ends := [end for end, inbox in pair.inboxes.items() if inbox]:
        pair.deliver(ends[0])
    assert pair.source.reads


def test_blocks_that_turn_out_to_hold_nan_are_not_committed():
    pair = Pair(budget=64)
    sequence = start_read_of_a_running_prompt(pair)
    step, *_ = pair.source.launched.popleft()  # it never runs, so its blocks hold nonsense
    result = pair.reader.runner.run(replace(step, spans=()))
    result = result._replace(tokens=[()], non_finite=frozenset({0}))
    pair.handle_events(SOURCE, [StepDone(step, result, StepTiming())])
    pair.settle()
    pair.check(sequence)
    assert sequence.hits.total == 0


def kill_source(pair, sequence):
    pair.kill(SOURCE)


def cut_stream(pair, sequence):
    pair.close_stream((READER, SOURCE))


def fail_write(pair, sequence):
    if pair.source.reads:
        pair.serve_read(SOURCE, error="it failed part of the way")


def freeze_source(pair, sequence):
    pair.frozen.add(SOURCE)
    pair.settle()
    pair.pass_deadline()
    assert answer(sequence) == expected(sequence.request)
    pair.frozen.clear()


def reset_caches(pair, sequence):
    for name in pair.nodes:
        pair.handle_events(name, [Received("other", Command(1, CommandType.RESET_CACHE))])


def abort(pair, sequence):
    pair.dispatcher.withdraw(sequence)
    pair.flush_router()


def kill_reader(pair, sequence):
    pair.kill(READER)


@pytest.mark.parametrize("layout", ["full", "two-states-and-a-window"])
@pytest.mark.parametrize(
    "fault", [kill_source, cut_stream, fail_write, freeze_source, reset_caches, abort, kill_reader]
)
def test_a_fault_at_any_step_changes_no_token_and_leaks_no_block(layout, fault, monkeypatch):
    """Half of the prefix is in the source's host tier, so the read has several batches."""
    monkeypatch.setattr(reads, "MAX_STAGING_BLOCKS", 2)
    for num_moves in count():
        pair = Pair(LAYOUTS[layout], host_blocks=100, budget=16).warm(PROMPT)
        tier, pool = pair.source.host_tier, pair.source.pool
        tier.save(evicted := pool.evict_and_hold(len(pool.by_hash) // 2))
        pool.release([block for block, _ in evicted])
        sequence, moves = pair.submit(request([*PROMPT, 7], 2)), count()
        pair.settle(until=lambda moves=moves, last=num_moves: next(moves) == last)
        if sequence.tokens:
            break
        fault(pair, sequence)
        pair.settle()
        pair.tick()
        pair.settle()
        pair.check(*[sequence] * (fault not in (abort, kill_reader)))
    assert sequence.hits.peer
    assert num_moves > 8


class TestWhichReadsASourceServes:
    @pytest.fixture
    def node(self):
        node = Pair().warm(PROMPT).source
        self.receive(node, RegisterPool((node.handle,)))
        return node

    @pytest.fixture
    def grant(self, node):
        wanted = WantedPrefix(tuple(node.pool.by_hash)[:2], (0,))
        return ReadGrant(GrantId("reader", 5), SOURCE, 1, node.info.fingerprint, wanted, (3, 9))

    @staticmethod
    def receive(node, *messages):
        return node.core.handle_events([Received("peer", message) for message in messages])

    def test_a_repeated_read_is_sent_once(self, node, grant):
        [send] = self.receive(node, grant, grant)
        assert send.transfer.targets == (3, 9)

    def test_a_draining_node_serves_reads(self, node, grant):
        self.receive(node, Command(1, CommandType.DRAIN))
        assert isinstance(*self.receive(node, grant), SendBlocks)

    def test_a_revoke_is_not_answered_while_a_write_is_in_flight(self, node, grant):
        self.receive(node, grant)
        assert self.receive(node, Revoke(grant.id)) == []

    def test_a_read_of_nothing_that_the_node_has_is_committed_at_once(self, node, grant):
        grant = replace(grant, wanted=WantedPrefix((bytes(32),) * 2, (0,)))
        assert self.receive(node, grant) == [Send("peer", ReadCommit(grant.id, 0, 0.0))]

    @pytest.mark.parametrize(
        ("before", "change", "reason"),
        [
            (Revoke(GrantId("reader", 5)), {}, "too late"),
            (DesiredState(number=1, paused=True), {}, "paused"),
            (None, {"source_incarnation": "earlier"}, "another incarnation"),
            (None, {"pool_epoch": 2}, "no pool of epoch 2"),
            (None, {"fingerprint": {"weights": "new"}}, "differ in weights"),
            (None, {"blocks": (3,)}, "1 blocks were granted for a prefix of 2"),
            (None, {"blocks": (3, 5000)}, "block 5,000 is outside"),
            (None, {"wanted": {"first_blocks": ()}}, "blocks from [] on"),
            (None, {"wanted": {"first_blocks": (3,)}}, "blocks from [3] on"),
        ],
    )
    def test_a_stale_or_unfit_read_is_declined(self, node, grant, before, change, reason):
        self.receive(node, *filter(None, [before]))
        for name, value in change.items():
            value = replace(getattr(grant, name), **value) if isinstance(value, dict) else value
            grant = replace(grant, **{name: value})
        [(_, drained)] = self.receive(node, grant)
        assert isinstance(drained, GrantDrained)
        assert reason in drained.reason
        assert not node.pool.counts().held

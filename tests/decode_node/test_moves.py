"""A drain moves running sequences to other nodes with their KV, or else replays them."""

from dataclasses import replace
from itertools import count

import pytest

from baton.core.desired_state import DesiredState
from baton.core.liveness import MOVE_TIMEOUT_S
from baton.core.messages import Abort, Command, CommandType, Ended, Submit
from baton.node.events import PeerLost, Received, Send
from router.dispatch.records import RequestRecord
from router.dispatch.sequence import RouterSequence
from tests.support.fakes import (
    BLOCK,
    LATE_GRAMMAR,
    LAYOUT,
    STATE_LAYOUTS,
    WINDOW_LAYOUTS,
    FakeNode,
    answer,
    expected,
    image,
    oracle,
    request,
)
from tests.support.moves import DrainingCluster, assert_blameless, route_of

LAYOUTS = {"full": LAYOUT, **WINDOW_LAYOUTS, **STATE_LAYOUTS}


def cluster_of(names="prefill-0 decode-0 decode-1", drafts=False, blocks=200, **options):
    def node(name):
        speculator = oracle(lambda at: at % 5 == 0) if drafts else None
        return FakeNode(name, speculator=speculator, blocks=blocks, **options)

    return DrainingCluster(list(map(node, names.split())))


def generating(cluster, wanted=None, tokens=3):
    """Returns a sequence that has at least this many tokens, and the name of its node."""
    sequence = cluster.submit(wanted or request(22, 16))
    cluster.settle(until=lambda: len(sequence.tokens) >= tokens)
    return sequence, sequence.record.attempts[-1].decode_node


def held_blocks(cluster, name):
    return cluster.nodes[name].pool.counts().held


def assert_finishes(cluster, *sequences):
    """No tick passes, so nothing is freed by a deadline."""
    cluster.settle()
    assert list(map(answer, sequences)) == [expected(each.request) for each in sequences]
    cluster.assert_idle()


def assert_moved(sequence, source):
    """Checks that each attempt after the first computed only the tokens after its last block."""
    first, *later = sequence.record.attempts
    assert (first.decode_node, first.error, sequence.record.replays) == (source, None, 0)
    assert later
    for attempt in later:
        assert (attempt.moved_from, attempt.prefill_node, attempt.error) == (source, None, None)
        assert 0 < attempt.num_tokens - attempt.hits.total <= BLOCK
    assert_blameless(sequence)


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize("shares", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_sequence_moves_from_any_place_in_a_block(layout, shares, drafts):
    for tokens in range(3, 3 + BLOCK):
        cluster = cluster_of(layout=layout, shares=shares, drafts=drafts)
        sequence, source = generating(cluster, request(22, 24), tokens)
        cluster.evict_now(source)
        cluster.settle_but_for_steps()  # those in flight may write the state that is to be read
        assert_finishes(cluster, sequence)
        assert_moved(sequence, source)
        assert sequence.record.attempts[1].hits.peer >= 24
        assert (sequence.cached_tokens, cluster.dispatcher.token_stats.moves) == (0, 1)
        assert shares or not cluster.nodes[source].pool.counts().cached


@pytest.mark.parametrize("shares", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("layout", ["full", "states-and-full"])
def test_the_choices_that_are_still_wanted_move(layout, shares):
    cluster = cluster_of(layout=LAYOUTS[layout], shares=shares)
    aborted, *choices = cluster.submit_choices(request(22, 12), 4)
    cluster.settle(until=lambda: len(aborted.tokens) >= 3)
    [(source, _)] = route_of(aborted)
    cluster.evict_now(source)
    cluster.dispatcher.withdraw(aborted)
    assert_finishes(cluster, *choices)
    assert_moved(choices[0], source)
    assert choices[0].record.moves == 3


@pytest.mark.parametrize(
    "wanted",
    [
        request(22, 16, grammar=LATE_GRAMMAR),
        request(22, 16, prompt_logprobs=0),
        request(22, 16, "tuned"),
        replace(request(22, 16), cache_salt="tenant"),
        replace(request(22, 16), media=(image(b"a", 2, 4),)),
        replace(request(23, 16), media=(image(b"a", 17, 4),)),
    ],
    ids=["grammar", "prompt-logprobs", "adapter", "salt", "image", "image-in-the-last-block"],
)
def test_every_kind_of_request_moves(wanted):
    cluster = cluster_of(max_loras=1, tile_tokens=4)
    cluster.store_adapters(["tuned"])
    sequence, source = generating(cluster, wanted, tokens=1)
    cluster.evict_now(source)
    assert_finishes(cluster, sequence)
    assert_moved(sequence, source)
    assert len(sequence.prompt_logprobs) == (0 if wanted.params.prompt_logprobs is None else 21)


@pytest.mark.parametrize(
    ("computed", "prompt_logprobs", "moves"), [(42, None, 1), (6, None, 0), (42, 0, 0)]
)
def test_a_prompt_moves_if_most_of_it_is_computed(computed, prompt_logprobs, moves):
    cluster = cluster_of("mixed-0 mixed-1")
    choices = cluster.submit_choices(request(60, 4, prompt_logprobs=prompt_logprobs), 2)
    [(source, _)] = route_of(choices[0])
    cluster.settle(until=lambda: cluster.nodes[source].core.status().computed_tokens >= computed)
    cluster.evict_now(source)
    cluster.settle_but_for_steps()
    assert_finishes(cluster, *choices)
    record = choices[0].record
    assert (record.moves, record.replays) == (moves, 1 - moves)
    assert record.attempts[1].hits.peer >= 40 * moves
    assert choices[0].cached_tokens == 0


def test_the_kv_of_a_prompt_whose_first_choice_was_aborted_is_freed():
    cluster = cluster_of("mixed-0 mixed-1")
    aborted, other = cluster.submit_choices(request(60, 4), 2)
    [(source, _)] = route_of(other)
    cluster.settle(until=lambda: cluster.nodes[source].core.status().computed_tokens >= 42)
    cluster.dispatcher.withdraw(aborted)
    cluster.flush_router()
    cluster.evict_now(source)
    assert_finishes(cluster, other)


def test_a_sequence_moves_when_its_node_changes_role():
    cluster = cluster_of()
    sequence, source = generating(cluster)
    cluster.set_role(source, "prefill")
    assert_finishes(cluster, sequence)
    assert_moved(sequence, source)
    assert cluster.nodes[source].core.info.role == "prefill"


def test_a_sequence_can_move_any_number_of_times():
    cluster = cluster_of("mixed-0 mixed-1")
    sequence, source = generating(cluster, request(22, 60))
    for _ in range(8):
        cluster.evict_now(source)
        cluster.settle(until=lambda source=source: not held_blocks(cluster, source))
        cluster.command(source, CommandType.UNDRAIN)
        view = cluster.dispatcher.nodes[source]
        cluster.settle(until=lambda view=view: view.is_ready)
        source = sequence.record.attempts[-1].decode_node
    assert_finishes(cluster, sequence)
    assert (sequence.record.moves, sequence.record.replays) == (8, 0)
    assert_blameless(sequence)


def test_a_move_goes_ahead_of_a_request_that_waits_for_room():
    cluster = cluster_of("mixed-0 mixed-1", blocks=30)
    sequence, source = generating(cluster, request(22, 30))
    other, _ = generating(cluster, request(range(30, 60), 30), tokens=1)
    urgent = RouterSequence(request([1] * 110, 2), RequestRecord("id", 110), lambda: None, -1)
    cluster.dispatcher.enqueue(urgent)
    cluster.evict_now(source)
    assert_finishes(cluster, sequence, other, urgent)
    assert_moved(sequence, source)


def test_a_leaving_node_exits_only_after_its_kv_has_been_read():
    cluster = cluster_of()
    sequence, source = generating(cluster)
    cluster.evict_now(source, CommandType.LEAVE)
    assert_finishes(cluster, sequence)
    assert_moved(sequence, source)
    assert cluster.exited == [source]


def test_a_sequence_with_no_full_block_moves_after_its_node_has_exited():
    cluster = cluster_of()
    sequence, source = generating(cluster, request(1, 16), tokens=1)
    cluster.evict_now(source, CommandType.LEAVE)
    cluster.frozen = {"decode-0", "decode-1"} - {source}
    cluster.settle()
    assert cluster.exited == [source]
    cluster.frozen.clear()
    assert_finishes(cluster, sequence)
    assert_moved(sequence, source)


def test_a_leaving_node_waits_for_a_frozen_reader_until_the_deadline():
    cluster = cluster_of()
    sequence, source = generating(cluster)
    cluster.frozen = {"decode-0", "decode-1"} - {source}
    cluster.evict_now(source, CommandType.LEAVE)
    for elapsed_s, exited in ((MOVE_TIMEOUT_S - 1, []), (1, [source])):
        cluster.tick(elapsed_s)
        cluster.settle()
        assert cluster.exited == exited
    cluster.frozen.clear()
    assert_finishes(cluster, sequence)
    assert_blameless(sequence)


@pytest.mark.parametrize("lacks", ["node", "room", "fingerprint"])
def test_a_sequence_that_no_node_can_take_is_replayed(lacks):
    others = {
        "node": [],
        "room": [FakeNode("mixed-1", seqs=1)],
        "fingerprint": [FakeNode("mixed-1", dtype="bfloat16")],
    }
    cluster = DrainingCluster([FakeNode("mixed-0"), *others[lacks]])
    sequences = [cluster.submit(request(22, 16, seed=seed)) for seed in range(2)]
    [sequence, *_] = (each for each in sequences if route_of(each) == [("mixed-0", None)])
    cluster.settle(until=lambda: sequence.tokens)
    cluster.evict_now("mixed-0")
    cluster.settle()
    assert held_blocks(cluster, "mixed-0") == 0
    cluster.command("mixed-0", CommandType.UNDRAIN)
    assert_finishes(cluster, *sequences)
    record = sequence.record
    assert (record.moves, record.replays) == (0, 1)
    assert record.attempts[0].error == "the node is draining"
    assert_blameless(sequence)


@pytest.mark.parametrize("fate", ["refuses", "has left", "drains", "dies"])
def test_another_node_reads_the_kv_if_the_first_gives_no_token(fate):
    cluster = cluster_of("mixed-0 mixed-1 mixed-2")
    sequence, source = generating(cluster)
    cluster.evict_now(source)
    cluster.settle(until=lambda: sequence.record.moves)
    first = sequence.record.attempts[-1].decode_node
    if fate in ("drains", "dies"):
        cluster.settle(until=lambda: cluster.nodes[source].reads)
    if fate == "dies":
        cluster.kill(first)
    elif fate == "has left":
        cluster.handle_events(first, [Received("front", Command(0, CommandType.LEAVE))])
        cluster.frozen.add(first)
        cluster.settle()
    else:
        cluster.handle_events(first, [Received("front", Command(0, CommandType.DRAIN))])
    assert_finishes(cluster, sequence)
    last = sequence.record.attempts[-1]
    assert (last.decode_node not in (source, first), last.moved_from) == (True, source)
    assert last.hits.peer >= 24
    errors = [attempt.error for attempt in sequence.record.attempts if attempt.error]
    assert errors == ([f"lost {first}"] if fate == "dies" else [])


def test_a_sequence_whose_source_dies_is_replayed_on_a_prefill_node():
    cluster = cluster_of()
    sequence, source = generating(cluster)
    cluster.evict_now(source)
    cluster.settle(until=lambda: cluster.nodes[source].reads)
    cluster.kill(source)
    assert_finishes(cluster, sequence)
    assert sequence.record.attempts[-1].prefill_node == "prefill-0"
    assert_blameless(sequence)


def test_a_read_that_fails_is_computed():
    cluster = cluster_of()
    sequence, source = generating(cluster)
    cluster.evict_now(source)
    cluster.settle(until=lambda: cluster.nodes[source].reads)
    cluster.serve_read(source, error="it failed part of the way")
    assert_finishes(cluster, sequence)
    assert [attempt.decode_computed_prompt_tokens for attempt in sequence.record.attempts] == [
        0,
        22,
    ]
    assert_blameless(sequence)


def test_a_pause_frees_the_kept_kv_without_its_router():
    cluster = cluster_of()
    sequence, source = generating(cluster)
    cluster.evict_now(source)
    cluster.frozen = {"router"}
    cluster.settle()
    assert held_blocks(cluster, source)
    cluster.handle_events(source, [Received("another router", DesiredState(1, paused=True))])
    assert not held_blocks(cluster, source)
    cluster.frozen.clear()
    cluster.settle()
    cluster.dispatcher.adopt(DesiredState(2))
    cluster.flush_router()
    assert_finishes(cluster, sequence)


def test_each_router_frees_only_its_own_kv():
    """Both routers number their attempts from 1."""
    cluster, routers = cluster_of("mixed-0", budget=64), {"first": 13, "second": 29}
    node = cluster.nodes["mixed-0"]
    submits = [Received(peer, Submit(1, request([n] * n, 2))) for peer, n in routers.items()]
    cluster.handle_events("mixed-0", submits)
    actions = node.core.handle_events([Received("first", Command(0, CommandType.DRAIN))])
    ended = [each for each in actions if isinstance(each, Send) and isinstance(each.message, Ended)]
    assert {peer: end.kept[0].num_blocks for peer, end in ended} == {"first": 3, "second": 7}
    cluster.settle()
    for event, held in ((Received("first", Abort(1, 0)), 7), (PeerLost("second"), 0)):
        cluster.handle_events("mixed-0", [event])
        assert held_blocks(cluster, "mixed-0") == held


@pytest.mark.parametrize("victim", ["source", "reader", "stream", "client"])
@pytest.mark.parametrize(
    ("layout", "transport", "shares"),
    [("full", "mapped", True), ("two-states-and-a-window", "gated", False)],
)
def test_a_kill_at_any_step_of_a_move_changes_no_token(layout, transport, shares, victim):
    options = {"layout": LAYOUTS[layout], "transports": (transport,), "shares": shares}
    for steps in count():
        cluster = cluster_of("mixed-0 mixed-1 mixed-2", **options)
        sequence, source = generating(cluster, request(14, 12))
        cluster.evict_now(source, CommandType.LEAVE)
        left = count(steps, -1)
        cluster.settle(until=lambda left=left: not next(left))
        if cluster.exited:
            break
        attempts = sequence.record.attempts
        reader = attempts[-1].decode_node if attempts[1:] else min(cluster.nodes.keys() - {source})
        if victim == "client":
            cluster.dispatcher.withdraw(sequence)
            cluster.flush_router()
        elif victim == "stream":
            cluster.close_stream((reader, source))
        else:
            cluster.kill(source if victim == "source" else reader)
        cluster.settle()
        cluster.tick()  # a revoke is repeated, and a load that nobody wants is cancelled
        assert_finishes(cluster, *[sequence] * (victim != "client"))
        assert source not in cluster.nodes
        assert sequence.failures == 0
    assert steps > 8

"""A node's state machine, while it waits for a file."""

from dataclasses import replace

import pytest

from baton.core.messages import Abort, Blame, Ended, Submit, Subscribe, Upload, Want
from baton.core.request import Media
from baton.node.events import Cut, CutDone, Launch, Prepare, Prepared, Received, Send, StopCut, Tick
from baton.node.pictures import PICTURE_TIMEOUT_S, PixelCache
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request

PICTURE = Media(b"digest", 1, 5, tile_starts=(2,))


@pytest.fixture
def machine():
    """With two requests for one picture, from the first of two routers."""
    machine = FakeNode("mixed-0", tile_tokens=2).machine
    machine.turn([Received(router, Subscribe()) for router in ("a", "b")])
    wanted = replace(request(6, 1), media=(PICTURE,))
    actions = machine.turn([Received("a", Submit(attempt, wanted)) for attempt in (1, 2)])
    assert sorted(sent(actions, Want)) == [Send(router, Want(b"digest")) for router in "ab"]
    assert not only(actions, Launch)
    return machine


def only(actions, kind):
    return [action for action in actions if isinstance(action, kind)]


def sent(actions, kind):
    return [action for action in only(actions, Send) if isinstance(action.message, kind)]


def test_it_asks_until_the_file_comes_and_cuts_it_once(machine):
    assert len(sent(machine.turn([Tick(1)]), Want)) == 2
    actions = machine.turn([Received("delivery", Upload(b"digest", b"file"))] * 2 + [Tick(1)])
    assert (only(actions, Cut), sent(actions, Want)) == ([Cut(PICTURE, b"file")], [])
    ready = only(machine.turn([CutDone(b"digest", (b"tile",))]), Prepare)
    launches = only(machine.turn([Prepared(each.sequence) for each in ready]), Launch)
    assert [tile.pixels for each in launches for _, tile in each.step.inlays] == [b"tile"] * 2


def test_other_requests_run_meanwhile(machine):
    assert only(machine.turn([Received("b", Submit(1, request(3, 1)))]), Launch)


@pytest.mark.parametrize(
    ("event", "is_hopeless"),
    [
        (Tick(PICTURE_TIMEOUT_S), False),
        (CutDone(b"digest", error="broken"), True),
        (CutDone(b"digest", (b"one", b"too many")), True),
    ],
)
def test_a_file_that_is_late_or_bad_ends_its_requests(machine, event, is_hopeless):
    ends = [send.message for send in sent(machine.turn([event]), Ended)]
    assert [(bool(end.error), end.blame is Blame.REQUEST) for end in ends] == [
        (True, is_hopeless)
    ] * 2
    assert not machine.status().blocks.held


def test_it_stops_asking_once_nobody_waits(machine):
    assert sent(machine.turn([Received("a", Abort(1)), Tick(1)]), Want)
    assert not sent(machine.turn([Received("a", Abort(2)), Tick(1)]), Want)


def test_decoding_stops_once_nobody_waits(machine):
    machine.turn([Received("delivery", Upload(b"digest", b"file"))])
    assert not only(machine.turn([Received("a", Abort(1)), Tick(1)]), StopCut)
    assert only(machine.turn([Received("a", Abort(2)), Tick(1)]), StopCut) == [StopCut(b"digest")]


def test_a_tile_outside_its_picture_never_reaches_the_model(machine):
    wanted = replace(request(6, 1), media=(replace(PICTURE, tile_starts=(4,)),))
    [end] = sent(machine.turn([Received("b", Submit(1, wanted))]), Ended)
    assert "do not fit" in end.message.error


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("names", ["prefill-0 decode-0 decode-1", "decode-0 decode-1"])
def test_an_answer_about_a_picture_goes_on_when_its_decode_node_dies(names, shares):
    cluster = FakeCluster([FakeNode(name, shares=shares, tile_tokens=2) for name in names.split()])
    job = cluster.submit(replace(request(6, 20), media=(PICTURE,)))
    cluster.settle(until=lambda: len(job.tokens) > 5)
    cluster.kill(first := job.record.attempts[0].decode_node)
    cluster.settle()
    assert [attempt.error for attempt in job.record.attempts] == [f"lost {first}", None]
    assert answer(job) == expected(job.request) != expected(request(6, 20))
    cluster.assert_idle()


def test_the_pixel_cache_drops_the_least_recently_used():
    cache = PixelCache(10)
    cache.put(b"a", (b"12", b"34"))
    cache.put(b"b", (b"1234",))
    cache.get(b"a")
    cache.put(b"c", (b"1234",))
    cache.put(b"d", (bytes(11),))
    assert [name for name in "abcd" if cache.get(name.encode())] == ["a", "c"]

"""How a node fetches and preprocesses the images of its requests."""

from dataclasses import replace

import pytest

from baton.core.messages import (
    Abort,
    Ended,
    FailureCause,
    MediaRequest,
    MediaUpload,
    Submit,
    Subscribe,
)
from baton.engine.sequence import Sequence
from baton.node.event_bus import EventBus
from baton.node.events import (
    CancelPreprocess,
    LaunchStep,
    PrepareSequence,
    PreprocessDone,
    PreprocessMedia,
    Received,
    Send,
    SequencePrepared,
    Tick,
)
from baton.node.media_loader import MEDIA_TIMEOUT_S, MediaLoader
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, image, request

IMAGE = image(b"digest", 1, 2)
PIXELS = bytes(IMAGE.tiles[0].size_bytes)


@pytest.fixture
def core():
    """With two requests for one image, from the first of two routers."""
    core = FakeNode("mixed-0", tile_tokens=2).core
    core.handle_events([Received(router, Subscribe()) for router in ("a", "b")])
    wanted = replace(request(6, 1), media=(IMAGE,))
    actions = core.handle_events([Received("a", Submit(attempt, wanted)) for attempt in (1, 2)])
    assert sorted(sent(actions, MediaRequest)) == [
        Send(router, MediaRequest(b"digest")) for router in "ab"
    ]
    assert not only(actions, LaunchStep)
    return core


def only(actions, kind):
    return [action for action in actions if isinstance(action, kind)]


def sent(actions, kind):
    return [action for action in only(actions, Send) if isinstance(action.message, kind)]


def test_a_node_asks_until_the_file_comes_and_preprocesses_it_once(core):
    assert len(sent(core.handle_events([Tick(1)]), MediaRequest)) == 2
    actions = core.handle_events(
        [Received("delivery", MediaUpload(b"digest", b"file"))] * 2 + [Tick(1)]
    )
    assert (only(actions, PreprocessMedia), sent(actions, MediaRequest)) == (
        [PreprocessMedia(IMAGE, b"file")],
        [],
    )
    ready = only(core.handle_events([PreprocessDone(b"digest", (PIXELS,))]), PrepareSequence)
    launches = only(
        core.handle_events([SequencePrepared(each.sequence) for each in ready]), LaunchStep
    )
    assert [task.pixels for each in launches for task in each.step.encoder_tasks] == [PIXELS]
    assert sum(len(each.step.encoder_inputs) for each in launches) == 2


def test_other_requests_run_meanwhile(core):
    assert only(core.handle_events([Received("b", Submit(1, request(3, 1)))]), LaunchStep)


@pytest.mark.parametrize(
    ("event", "is_permanent"),
    [
        (Tick(MEDIA_TIMEOUT_S), False),
        (PreprocessDone(b"digest", error="broken"), True),
        (PreprocessDone(b"digest", (PIXELS, PIXELS)), True),
        (PreprocessDone(b"digest", (b"too few",)), True),
    ],
)
def test_a_file_that_is_late_or_bad_ends_its_requests(core, event, is_permanent):
    ends = [send.message for send in sent(core.handle_events([event]), Ended)]
    assert [(bool(end.error), end.cause is FailureCause.REQUEST) for end in ends] == [
        (True, is_permanent)
    ] * 2
    assert not core.status().blocks.held


def test_a_node_stops_asking_once_nobody_waits(core):
    assert sent(core.handle_events([Received("a", Abort(1)), Tick(1)]), MediaRequest)
    assert not sent(core.handle_events([Received("a", Abort(2)), Tick(1)]), MediaRequest)


def test_decoding_stops_once_nobody_waits(core):
    core.handle_events([Received("delivery", MediaUpload(b"digest", b"file"))])
    assert not only(core.handle_events([Received("a", Abort(1)), Tick(1)]), CancelPreprocess)
    assert only(core.handle_events([Received("a", Abort(2)), Tick(1)]), CancelPreprocess) == [
        CancelPreprocess(b"digest")
    ]


@pytest.mark.parametrize(
    "item",
    [
        replace(IMAGE, end=3),
        replace(IMAGE, tiles=()),
        image(b"digest", 0, 3),
        replace(image(b"digest", 3, 2), end=6),
    ],
    ids=["outside its image", "missing", "too large", "at the prompt's end"],
)
def test_a_wrong_tile_never_reaches_the_model(core, item):
    wanted = replace(request(6, 1), media=(item,))
    [end] = sent(core.handle_events([Received("b", Submit(1, wanted))]), Ended)
    assert "do not fit" in end.message.error


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("names", ["prefill-0 decode-0 decode-1", "decode-0 decode-1"])
def test_an_answer_about_an_image_goes_on_when_its_decode_node_dies(names, shares):
    cluster = FakeCluster([FakeNode(name, shares=shares, tile_tokens=2) for name in names.split()])
    sequence = cluster.submit(replace(request(6, 20), media=(IMAGE,)))
    cluster.settle(until=lambda: len(sequence.tokens) > 5)
    cluster.kill(first := sequence.record.attempts[0].decode_node)
    cluster.settle()
    assert [attempt.error for attempt in sequence.record.attempts] == [f"lost {first}", None]
    assert answer(sequence) == expected(sequence.request) != expected(request(6, 20))
    cluster.assert_idle()


def test_the_pixel_cache_drops_the_least_recently_used():
    bus, loader = EventBus(), MediaLoader(FakeNode("mixed-0").scheduler, cache_bytes=60)
    loader.register(bus)

    def preprocess(digest, size_bytes):
        bus.dispatch(PreprocessDone(digest, (bytes(size_bytes),)))

    def is_cached(digest):
        wanted = replace(request(6, 1), media=(replace(IMAGE, digest=digest),))
        bus.apply(loader.load(Sequence(wanted)))
        return bool(only(bus.take_actions(), PrepareSequence))

    preprocess(b"a", 24)
    preprocess(b"b", 24)
    assert is_cached(b"a")
    preprocess(b"c", 24)
    preprocess(b"d", 61)
    assert [name for name in "abcd" if is_cached(name.encode())] == ["a", "c"]

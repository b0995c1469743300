"""The socket between a front and its rank 0."""

import asyncio
import tempfile
from itertools import chain, islice
from pathlib import Path

import pytest
import uvloop

from baton.core.errors import BatonError
from baton.node.link import Frame, FrameKind, FrontLink, RankLink

FRAMES = [
    Frame(FrameKind.DRAINED, ""),
    *(Frame(FrameKind.DATA, f"caller-{n}", bytes([n % 256]) * n) for n in range(1000)),
    Frame(FrameKind.DATA, "delivery", bytes(range(256)) * 20_000),  # more than a socket buffers
    Frame(FrameKind.CLOSE, "é"),
]


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # `tmp_path` can be too long for a socket
        yield Path(name)


def test_frames_of_any_size_arrive_whole_and_in_order_both_ways(folder):
    async def exchange():
        at_front = asyncio.Queue()
        front, rank = FrontLink(folder, at_front.put_nowait), RankLink(folder)
        await front.accept()
        for frame in FRAMES:  # nobody reads yet, and the front must not block
            front.send(frame)

        def echo():
            for frame in islice(chain.from_iterable(rank.receive()), len(FRAMES)):
                rank.send(frame)

        await asyncio.to_thread(echo)
        echoed = [await at_front.get() for _ in FRAMES]
        front.close()
        return echoed

    assert uvloop.run(exchange()) == FRAMES


def test_a_rank_outlives_its_link_and_the_next_incarnation_gets_a_new_one(folder):
    async def serve_and_stop():
        front, rank = FrontLink(folder, lambda frame: None), RankLink(folder)
        await front.accept()
        front.close()
        front.send(FRAMES[0])
        received = await asyncio.to_thread(list, rank.receive())
        rank.send(FRAMES[0])
        return received

    assert [uvloop.run(serve_and_stop()) for _ in range(2)] == [[], []]


def test_a_frame_that_the_front_cannot_handle_is_an_error_and_not_a_silent_node(folder):
    async def serve():
        front, rank = FrontLink(folder, lambda frame: {}[frame.peer]), RankLink(folder)
        await front.accept()
        rank.send(Frame(FrameKind.DATA, "caller-7"))
        try:
            await asyncio.wait_for(front.until_failed(), 30)
        finally:
            front.close()

    with pytest.raises(BatonError, match=r"KeyError.*caller-7"):
        uvloop.run(serve())

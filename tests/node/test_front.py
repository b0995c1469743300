"""A real node's gRPC port."""

import asyncio

import pytest

from baton.core.messages import Subscribe
from baton.wire import codec, streams
from tests.support.server import Server, tokens


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server(tiny_model, "--mixed 1", BATON_CLUSTER_TOKEN="right") as server:
        yield server


def exchange(server, data, token="right", incarnation=None):
    async def talk():
        outbox = asyncio.Queue()
        outbox.put_nowait(data)
        address = server.nodes()["mixed-0"]["address"]
        async with streams.dial(address, token, outbox, incarnation) as stream:
            return codec.decode(await stream.receive())

    return asyncio.run(talk())


def test_a_peer_with_the_token_is_told_who_the_node_is(server):
    info, status = exchange(server, codec.encode([Subscribe()]))
    assert info.incarnation == server.nodes()["mixed-0"]["incarnation"]
    assert status.blocks.total == server.nodes()["mixed-0"]["blocks"]["total"]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"token": "wrong"}, "BATON_CLUSTER_TOKEN"), ({"incarnation": "earlier"}, "restarted")],
)
def test_a_stranger_or_a_stale_peer_is_turned_away(server, options, words):
    with pytest.raises(streams.StreamClosedError, match=words):
        exchange(server, codec.encode([Subscribe()]), **options)


def test_garbage_closes_that_stream_and_nothing_else(server):
    with pytest.raises(streams.StreamClosedError):
        exchange(server, b"\xff" * 20)
    assert len(tokens(server.complete("a", max_tokens=2))) == 2

"""What only `tcp` has: a port that anyone can reach, and a gate that checks every block."""

import socket
from contextlib import suppress

import numpy as np
import pytest

from baton.core.settings import Device
from baton.wire import auth
from tests.support.ranks import TOKEN, plain_pool
from transfer.errors import TransferError
from transfer.tcp import frames
from transfer.tcp.transport import ADDRESS, connect
from transfer.transport import TransportConfig

pytestmark = pytest.mark.model  # a peer in another process

SIZE = 1024  # of a block in one region
KINDS = [("tcp", "cpu"), ("staged", "cpu"), pytest.param(("tcp", "cuda"), marks=pytest.mark.gpu)]


@pytest.fixture(params=KINDS, ids="-".join)
def address(request, owner):
    transport, device = request.param
    handle = owner.reset(plain_pool(9), [transport], device)
    owner.allow(1, (2, 3))
    owner.allow(2, (4,))
    return handle.addresses[0].data


def authenticated(address, token=TOKEN):
    return connect(address, TransportConfig(Device.CPU, token))


def frame(grants, blocks, regions=range(1), offset=0, size=SIZE):
    return frames.Frame(regions, offset, size, np.array(grants), np.array(blocks)).to_bytes()


def is_closed(connection):
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


BAD = {
    "garbage": b"GET / HTTP/1.1\r\nHost: baton\r\n\r\n",
    "huge count": frames.HEADER.pack(0, 1, 0, SIZE, 2**32 - 1),
    "huge size": frame([1], [2], size=2**32 - 1),
    "past the block's end": frame([1], [2], offset=1),
    "no such region": frame([1], [2], regions=range(2, 4)),
    "no regions": frame([1], [2], regions=range(0)),
    "outside the pool": frame([1], [9]),
    "negative block": frame([1], [-1]),
    "another grant's block": frame([1, 1], [2, 4]),
    "probe outside the probe block": frame([0], [2]),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_frame_closes_that_connection_and_nothing_else(owner, address, kind):
    before = owner.regions()
    with authenticated(address) as good, authenticated(address) as bad:
        with suppress(OSError):
            bad.sendall(BAD[kind] + bytes(4 * SIZE))
        assert is_closed(bad)
        good.sendall(frame([2], [4]) + b"g" * SIZE)
        assert good.recv(1) == frames.ACK
    before[0][4] = ord("g")
    assert all(map(np.array_equal, owner.regions(), before))


@pytest.mark.parametrize("length", [7, 25, 100])
def test_a_truncated_frame_closes_its_connection(address, length):
    with authenticated(address) as connection:
        connection.sendall((frame([1], [2]) + bytes(SIZE))[:length])
        connection.shutdown(socket.SHUT_WR)
        assert is_closed(connection)
    authenticated(address).close()


def test_a_stranger_gets_no_further_than_the_challenge(owner, address):
    with pytest.raises(TransferError, match="BATON_CLUSTER_TOKEN"):
        authenticated(address, token="wrong")
    with pytest.raises(TransferError, match="did not let us in"):
        authenticated(bytes(16) + address[16:])  # meant for an earlier pool at the same port
    before = owner.regions()
    with socket.create_connection(("127.0.0.1", ADDRESS.unpack_from(address)[1])) as stranger:
        frames.read_exactly(stranger, auth.CHALLENGE_BYTES)
        stranger.sendall(frame([1], [2]) + bytes(SIZE))
        assert is_closed(stranger)
    assert all(map(np.array_equal, owner.regions(), before))


def test_a_grant_is_cut_off_mid_block_and_its_neighbour_still_lands(owner, address):
    with authenticated(address) as connection:
        connection.sendall(frame([1, 1, 2], [2, 3, 4]) + b"a" * (SIZE // 2))
        owner.forbid(1)
        owner.allow(3, (2, 3))  # the blocks have a new owner at once
        expected = owner.regions()
        connection.sendall(b"b" * (SIZE + SIZE // 2) + b"c" * SIZE)
        assert connection.recv(1) == frames.ACK
    expected[0][4] = ord("c")
    assert all(map(np.array_equal, owner.regions(), expected))

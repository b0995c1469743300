"""A caller without the cluster token cannot hold on to a `tcp` port's threads and descriptors."""

import select
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from baton.core.settings import Device
from baton.wire import auth, sockets
from tests.support.ranks import TOKEN, plain_pool
from transfer.pool import allocate
from transfer.tcp import frames
from transfer.tcp.receiver import Receiver
from transfer.transport import TransportConfig


def receiver(folder, timeout_s):
    pool = allocate(plain_pool(2), Device.CPU, folder)
    return closing(
        Receiver(pool, TransportConfig(Device.CPU, TOKEN, timeout_s=timeout_s), staged=False)
    )


def test_a_trickled_proof_gets_no_more_time(tmp_path):
    with (
        receiver(tmp_path, timeout_s=0.5) as listening,
        socket.create_connection(("127.0.0.1", listening.port), 30) as caller,
        suppress(ConnectionError),
    ):
        frames.read_exactly(caller, auth.CHALLENGE_BYTES)
        for _ in range(auth.PROOF_BYTES - 1):
            caller.sendall(b"a")
            select.select([caller], [], [], 0.25)
        pytest.fail("the handshake outlived its deadline")


def test_silent_callers_make_way_for_a_peer(tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_PENDING", 2)
    with receiver(tmp_path, timeout_s=3600) as listening, ExitStack() as stack:
        callers = []
        for _ in range(3):
            caller = stack.enter_context(
                socket.create_connection(("127.0.0.1", listening.port), 30)
            )
            challenge = frames.read_exactly(caller, auth.CHALLENGE_BYTES)
            callers.append(caller)
        assert callers[0].recv(1) == b""
        callers[-1].sendall(auth.prove(TOKEN, challenge, listening.pool_id))
        assert callers[-1].recv(1) == frames.ACK

"""`tcp` between two hosts, which are network namespaces joined by a veth pair."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.ranks import RemoteRank, plain_pool
from tests.support.server import eventually

pytestmark = pytest.mark.netns

NEAR, FAR = (f"baton-{os.getpid()}-{side}" for side in ("near", "far"))
POOL = plain_pool(65, layers=2, heads=1, head_bytes=1 << 20)  # far more than sockets buffer


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    ip(f"netns add {NEAR}")
    ip(f"netns add {FAR}")
    try:
        ip(f"link add wire netns {NEAR} type veth peer name wire netns {FAR}")
        for number, host in enumerate((NEAR, FAR), 1):
            ip(f"-n {host} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {host} link set wire up")
        with (
            RemoteRank("ip", "netns", "exec", NEAR) as a,
            RemoteRank("ip", "netns", "exec", FAR) as b,
        ):
            yield a, b
    finally:
        ip(f"netns delete {NEAR}")
        ip(f"netns delete {FAR}")


def unread_bytes(rank):
    rows = Path(f"/proc/{rank.process.pid}/net/tcp").read_text().splitlines()[1:]
    return max(int(row.split()[4].partition(":")[2], 16) for row in rows)


def test_a_link_cut_mid_layer_fails_that_transfer_and_writes_nothing_late(hosts):
    writer, owner = hosts
    handle = owner.reset(POOL, ["tcp"], host="192.0.2.2", timeout_s=120)
    writer.reset(POOL, ["tcp"], host="192.0.2.1", timeout_s=3)
    writer.open(handle)
    assert writer.next_event().transport == "tcp"
    first, second = tuple(range(0, 64, 2)), tuple(range(1, 64, 2))
    owner.allow(1, first)
    source, before = writer.regions(), owner.regions()

    owner.process.send_signal(signal.SIGSTOP)  # so that the layer cannot pass before the cut
    writer.send_blocks(first, first)
    eventually(lambda: unread_bytes(owner) > 10_000)
    ip(f"-n {FAR} link set wire down")
    owner.process.send_signal(signal.SIGCONT)
    assert "the connection failed" in writer.outcome().error
    owner.forbid(1)
    expected = owner.regions()
    assert np.array_equal(expected[0][0, 0, :1000], source[0][0, 0, :1000])
    assert np.array_equal(expected[0][62], before[0][62])

    # The old connection's buffered bytes now get through, and the owner is still reading it.
    ip(f"-n {FAR} link set wire up")
    sockets = Path(f"/proc/{writer.process.pid}/net/tcp")
    eventually(
        lambda: all(
            row.split()[4].startswith("00000000:") for row in sockets.read_text().splitlines()[1:]
        )
    )
    owner.allow(2, second)
    writer.send_blocks(second, second, (2,) * 32)
    assert writer.outcome().error is None
    for region, sent in zip(expected, source, strict=True):
        region[second,] = sent[second,]
    assert all(map(np.array_equal, owner.regions(), expected))

"""A rank notices a host that vanishes without closing its connections."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.netns

# It runs in its own network namespace, where taking the loopback link down drops every packet.
SCRIPT = """
import subprocess
import pytest, zmq
from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.distributed import sockets

sockets.WORKER_KEEPALIVE_IDLE_S = sockets.WORKER_KEEPALIVE_INTERVAL_S = 1
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
factory = sockets.SocketFactory(zmq.Context(), "token")
near, far = (sockets.RankConnection(factory, Endpoint(), peer) for peer in ("rank 1", "rank 0"))
near.connect(far.url)
far.connect(near.url)
subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
near.send(b"a step that is never acknowledged")
with pytest.raises(BatonError, match="rank 1 is gone"):
    near.receive()
"""


def test_keepalive_ends_the_connection_to_a_lost_host():
    subprocess.run(["unshare", "--net", sys.executable, "-c", SCRIPT], timeout=120, check=True)

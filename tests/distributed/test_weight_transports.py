"""A weight broadcast fails in time when another member does not take part."""

import socket
import subprocess
import sys
from datetime import timedelta

import pytest

from baton.core.errors import BatonError
from baton.core.weight_updates import WeightTransportKind, WeightTransportSpec
from baton.distributed import weight_transports
from tests.support.hosts import with_faults
from tests.support.server import environment

ALONE = """
from datetime import timedelta
import pytest
from baton.core.errors import BatonError
from baton.core.weight_updates import WeightTransportKind, WeightTransportSpec
from baton.distributed import weight_transports

weight_transports._TIMEOUT = timedelta(seconds=3)
spec = WeightTransportSpec(WeightTransportKind.NCCL, "", 256)
transport = weight_transports.WEIGHT_TRANSPORTS[spec.kind](spec, "127.0.0.1")
transport.set_world_size(2)
with pytest.raises(BatonError, match="the nccl broadcast failed") as failure:
    transport.transfer(256)
print(failure.value)
transport.close()
"""


@pytest.mark.timeout(60, method="thread")
def test_a_node_gives_up_on_a_trainer_that_is_frozen(monkeypatch):
    monkeypatch.setattr(weight_transports, "_TIMEOUT", timedelta(seconds=0.2))
    with socket.create_server(("127.0.0.1", 0)) as frozen:  # the kernel still takes its calls
        spec = WeightTransportSpec(
            WeightTransportKind.GLOO, f"127.0.0.1:{frozen.getsockname()[1]}", 256, 1, 2
        )
        with pytest.raises(BatonError, match="the gloo broadcast failed"):
            weight_transports.WEIGHT_TRANSPORTS[spec.kind](spec, "127.0.0.1")


@pytest.mark.gpu
def test_a_trainer_gives_up_on_a_rank_that_never_joins(tmp_path):
    variables = environment(**with_faults(tmp_path, NCCL_ON_ONE_CARD="1"))
    subprocess.run([sys.executable, "-P", "-c", ALONE], env=variables, timeout=90, check=True)

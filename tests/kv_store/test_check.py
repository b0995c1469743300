"""What a node says of its host before it joins a Mooncake Store. None of these connects."""

import pytest

from baton.core.errors import BatonError
from baton.kv_store.check import check_mooncake_host

LOCAL, REMOTE = "mooncake://localhost:50051", "mooncake://master.invalid:50051"


def test_a_node_on_loopback_lends_memory_only_to_a_master_on_loopback(caplog):
    check_mooncake_host(LOCAL, 1 << 30, "127.0.0.1")
    check_mooncake_host(REMOTE, 0, "127.0.0.1")
    assert not caplog.text
    with pytest.raises(BatonError, match="drop --kv-store-size"):
        check_mooncake_host(REMOTE, 1 << 30, "127.0.0.1")


def test_a_node_beyond_loopback_warns_of_mooncakes_listeners(caplog):
    check_mooncake_host(REMOTE, 1 << 30, "192.0.2.1")
    assert "every interface, not only on 192.0.2.1" in caplog.text

from dataclasses import replace
from queue import Empty, SimpleQueue

import pytest
import torch

from baton.core.kv import PoolHandle, Shipment
from transfer.messager import CacheMessager
from transfer.shm import ShmTransport

SHIPMENT = Shipment(1, "peer", sources=(0, 1, 5), targets=(7, 8, 2))


@pytest.fixture(params=["memfd", "file"])
def pools(request, tmp_path_factory, monkeypatch):
    if request.param == "file":  # as on a Mac
        monkeypatch.delattr("os.memfd_create", raising=False)
    pair = [ShmTransport(torch.Size((3, n, 256)), tmp_path_factory.mktemp("node")) for n in (6, 9)]
    for transport in pair:
        transport.pool.random_(256)
    return *pair, PoolHandle(1, 9, "shm", pair[1].address)


def test_each_layer_is_sent_once_it_is_written_and_not_before(pools):
    source, target, handle = pools
    messager, done, expected = CacheMessager(source), SimpleQueue(), target.pool.clone()
    messager.open("peer", handle)
    hook = messager.ship([SHIPMENT], done.put)
    messager.close("peer")
    hook.started()
    for layer in range(3):
        with pytest.raises(Empty):
            done.get(timeout=0.05)
        source.pool[layer].random_(256)
        hook.written(layer)

    shipped = done.get()
    expected[:, SHIPMENT.targets] = source.pool[:, SHIPMENT.sources]
    assert torch.equal(target.pool, expected)
    assert shipped.error is None
    assert [layer.computed_ms < layer.sent_ms for layer in shipped.layers] == [True] * 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda handle: replace(handle, transport="ipc"), "it offers ipc"),
        (lambda handle: replace(handle, num_blocks=10), "not the pool that was offered"),
        (lambda handle: replace(handle, address=bytes(16) + handle.address[16:]), "not the pool"),
        (lambda handle: replace(handle, address=handle.address + b"-gone"), "cannot map"),
    ],
)
def test_a_pool_that_is_not_the_offered_one_is_never_written(pools, change, words):
    source, target, handle = pools
    messager, done, before = CacheMessager(source), SimpleQueue(), target.pool.clone()
    messager.open("peer", change(handle))
    messager.ship([SHIPMENT], done.put)
    assert words in done.get().error
    assert torch.equal(target.pool, before)
    messager.close("peer")

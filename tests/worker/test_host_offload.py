"""The host tier's copies."""

import pytest
import torch

from baton.core.kv import CacheSpec, KVLayout
from baton.kernels.kv_layout import KVCache
from baton.kv_cache.tiers.base import Swap
from baton.worker.offload.host import HostStorage
from tests.support.engine import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_long_runs_and_scattered_blocks_trade_places_through_the_host(device):
    cache = torch.randint(256, (3, 30, 256 << 10), dtype=torch.uint8).to(device)
    layout = KVLayout.of([CacheSpec(16, 128)] * 3, 16, "float32", 4)
    tier, expected = HostStorage(KVCache(cache.view(-1), layout), 30), cache.clone()
    blocks = [*range(11, 1, -1), 29, 0, 14, *range(16, 26)]
    slots = [*range(9, -1, -1), 12, 11, 10, *range(29, 19, -1)]
    targets = [*range(25, 15, -1), 0, 1, 29, *range(2, 12)]
    expected[:, targets] = expected[:, blocks]
    saves, loads = zip(blocks, slots, strict=True), zip(slots, targets, strict=True)
    tier.start(Swap(tier.name, list(saves), []))()
    tier.start(Swap(tier.name, [], list(loads)))()
    assert torch.equal(cache, expected)

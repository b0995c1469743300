"""The cache manager with two tiers, neither of which it knows by name."""

from collections import defaultdict

from baton.kv_cache.tiers.host import HostTier
from tests.support.fakes import BLOCK, expected, request
from tests.support.scheduler import FakeEngine


class NamedTier(HostTier):
    def __init__(self, name, pool, num_slots):
        super().__init__(pool, num_slots)
        self._name = name

    def take_swap(self):
        swap = super().take_swap()
        return swap and swap._replace(tier=self._name)


def engine_with_tiers(**slots):
    """Returns an engine of 8 blocks, and the number of blocks that each tier has loaded."""
    engine = FakeEngine(
        blocks=8, make_tiers=lambda pool: [NamedTier(name, pool, n) for name, n in slots.items()]
    )
    stored, loaded = {}, defaultdict(int)

    def swap(swap):
        blocks = engine.runner.blocks
        stored.update({(swap.tier, slot): list(blocks[block]) for block, slot in swap.saves})
        blocks.update({block: list(stored[swap.tier, slot]) for slot, block in swap.loads})
        loaded[swap.tier] += len(swap.loads)

    engine.runner.swap = swap
    return engine, loaded


def test_a_prefix_is_loaded_from_the_tier_that_has_the_most_of_it():
    engine, loaded = engine_with_tiers(small=2, large=32)
    prompt, evicting = request(5 * BLOCK + 1, 3), request(range(40, 40 + 7 * BLOCK), 3)
    for each in (prompt, evicting, prompt):
        assert engine.run([each]) == [expected(each)]
    assert loaded == {"small": 0, "large": 5}
    assert engine.scheduler.stats().computed_tokens == (21 + 2) + (28 + 2) + (1 + 2)
    assert engine.pool.available == 8


def test_routers_are_told_of_a_block_until_no_tier_has_it():
    engine, _ = engine_with_tiers(small=2, large=32)
    engine.run([request(5 * BLOCK + 1, 1)])
    first = set(engine.kv_cache.take_events().added)
    engine.run([request(range(40, 40 + 7 * BLOCK), 3)])
    events, snapshot = engine.kv_cache.take_events(), engine.kv_cache.snapshot()
    assert not events.removed
    assert len(first) == 5
    assert first == set(events.offloaded) == set(snapshot.offloaded)
    assert first.isdisjoint(events.added + snapshot.added)
    engine.scheduler.reset_caches()
    assert first <= set(engine.kv_cache.take_events().removed)

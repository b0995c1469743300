"""The block pool, against a plain count of holders."""

from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.core.node import BlockCounts
from baton.kv_cache.block_pool import BlockPool


def test_a_run_of_adjacent_blocks_is_preferred_to_the_first_free_ones():
    pool = BlockPool(10)
    pool.allocate(10)
    pool.release([0, 2, 5, 6, 7])
    assert pool.allocate(3) == [5, 6, 7]
    assert pool.allocate(2) == [0, 2]


def test_quarantine_outlasts_the_holder():
    pool = BlockPool(4)
    blocks = pool.allocate(3)
    pool.quarantine(blocks[:2])
    pool.release(blocks)
    assert pool.counts() == BlockCounts(total=4, free=2, cached=0, held=0, quarantined=2)
    assert set(pool.allocate(2)).isdisjoint(blocks[:2])
    pool.end_quarantine(blocks[:2])
    assert pool.counts() == BlockCounts(total=4, free=2, cached=0, held=2, quarantined=0)


def test_a_block_takes_its_hash_over_from_a_cached_block_but_not_from_a_held_one():
    pool = BlockPool(3)
    old, beside, new = pool.allocate(3)
    pool.cache_block(old, b"hash")
    pool.cache_block(beside, b"hash")
    assert pool.by_hash == {b"hash": old}
    pool.release([old, beside])
    pool.cache_block(new, b"hash")
    assert pool.by_hash == {b"hash": new}
    assert pool.counts() == BlockCounts(total=3, free=2, cached=0, held=1, quarantined=0)


def cache(pool, name, is_copy=False):
    pool.cache_block(block := pool.allocate(1)[0], name)
    pool.mark_copies([block] * is_copy)
    pool.release([block])
    return block


def eviction_order(pool):
    return [name for _, name in pool.evict_until_free(pool.total)]


@pytest.mark.parametrize(("age_s", "first"), [(9, b"old"), (10, b"copy")])
def test_a_copy_is_evicted_first_once_it_has_a_sixteenth_of_the_oldest_age(age_s, first):
    pool = BlockPool(2)
    cache(pool, b"old")
    pool.tick(160 - age_s)
    cache(pool, b"copy", is_copy=True)
    pool.tick(age_s)
    assert eviction_order(pool)[0] == first


@pytest.mark.parametrize(("hold", "first"), [("hold", b"copy"), ("reuse", b"old")])
def test_a_hit_makes_a_copy_an_ordinary_block_and_a_transfer_does_not(hold, first):
    pool = BlockPool(2)
    cache(pool, b"old")
    getattr(pool, hold)([block := cache(pool, b"copy", is_copy=True)])
    pool.release([block])
    assert eviction_order(pool)[0] == first


@pytest.mark.parametrize(
    "remove",
    [
        lambda pool: pool.evict_until_free(1),
        lambda pool: pool.release([block for block, _ in pool.evict_and_hold(1)]),
        lambda pool: pool.discard([pool.by_hash[b"copy"]]),
    ],
)
def test_a_block_that_was_a_copy_is_not_one_in_its_next_use(remove):
    pool = BlockPool(2)
    cache(pool, b"old")
    cache(pool, b"copy", is_copy=True)
    remove(pool)
    cache(pool, b"new")
    assert eviction_order(pool) == [b"old", b"new"]


class PoolAgainstCounter(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.holders = BlockPool(12), Counter()

    @rule(count=st.integers(0, 12))
    def allocate(self, count):
        blocks = self.pool.allocate(min(count, self.pool.available))
        assert len(set(blocks) - set(+self.holders)) == len(blocks)
        self.holders.update(blocks)

    @precondition(lambda self: +self.holders)
    @rule(data=st.data(), change=st.sampled_from([1, -1, -1]))
    def hold_or_release(self, data, change):
        block = data.draw(st.sampled_from(sorted(+self.holders)))
        (self.pool.hold if change > 0 else self.pool.release)([block])
        self.holders[block] += change

    @invariant()
    def counts_agree(self):
        counts = self.pool.counts()
        assert (counts.held, counts.free) == (len(+self.holders), 12 - len(+self.holders))


TestPoolAgainstCounter = PoolAgainstCounter.TestCase

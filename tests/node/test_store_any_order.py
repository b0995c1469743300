"""Hypothesis drives the KV store through its own faults, and those of peer reads."""

import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from baton.core.kv_sources import PrefixSource
from baton.core.rates import STORE
from baton.kv_cache.tiers.host import SwapPolicy
from tests.node.test_any_order import NAMES, TRANSPORTS
from tests.node.test_peer_reads_any_order import EVENTS, MAX_LEN, ReadingWorld
from tests.node.test_store import LAYOUTS, start
from tests.support.fake_store import StoringCluster
from tests.support.fakes import answer, expected, request


class StoringWorld(ReadingWorld):
    """Every node has two ranks that use the store. A later world may start on the same store."""

    store_ranks = 2

    def __init__(self, entries, *settings):
        self._entries = entries
        super().__init__(*settings)

    def make_cluster(self, nodes):
        return StoringCluster(nodes, self._entries, choose_sources=self._choose_sources)

    def _choose_sources(self, node, submit):
        sources = list(super()._choose_sources(node, submit))
        store = PrefixSource(STORE, MAX_LEN, self._random.choice((0, 3, 100)))
        return [store, *sources] if self._random.randrange(4) else sources

    def use_store(self, n):
        for _ in range(1 + n % 40):
            moves = self.cluster.next_events()
            if calls := [call for move, call in moves if move == self.cluster.use_store]:
                self.cluster.use_store(calls[(n := n * 7 % 10_007) % len(calls)])

    def hang_store(self, n):
        self.cluster.hung.add(NAMES[n % 4])

    def thaw(self, n):
        super().thaw(n)
        self.cluster.hung.clear()

    def kill_store_process(self, n):
        if NAMES[n % 4] in self.cluster.nodes:
            self.cluster.fail_calls(NAMES[n % 4], n // 4 % 2)

    def evict_entry(self, n):
        if self._entries:
            del self._entries[list(self._entries)[-1 - n % len(self._entries)]]

    def reset_cache(self, n):
        if n % 5 == 0:  # seldom, since it empties the store
            super().reset_cache(n // 5)

    def check_outcome(self):
        self.cluster.hung.clear()
        super().check_outcome()


STORE_EVENTS = ["use_store"] * 12 + ["hang_store", "kill_store_process", "evict_entry"]


@pytest.mark.cluster_cache
@settings(max_examples=20, phases=[Phase.generate])  # a history takes minutes to shrink
@given(
    layout=st.sampled_from(list(LAYOUTS.values())),
    transports=st.sampled_from(TRANSPORTS),
    budget=st.integers(2, 9),
    caching=st.tuples(
        st.sampled_from([0, 3, 60]),
        st.just(True),
        st.builds(SwapPolicy, st.sampled_from([0, 4]), st.sampled_from([0, 20])),
    ),
    miss_period=st.sampled_from([0, 0, 2, 5]),
    lora=st.tuples(st.sampled_from([0, 0, 0, 2]), st.sampled_from([1, 100])),
    seed=st.integers(0, 2**32),
)
def test_no_history_of_the_store_changes_an_answer_or_leaks_a_block(
    layout, transports, budget, caching, miss_period, lora, seed
):
    """The whole cluster is killed at some step, and another gets the same requests."""
    entries, history = {}, random.Random(seed)
    events = [(e, history.randrange(10_000)) for e in history.choices(EVENTS + STORE_EVENTS, k=200)]
    for length in (history.randrange(100, 200), 200):
        world = StoringWorld(entries, layout, transports, budget, caching, miss_period, 0, lora)
        for event, number in events[:length]:
            getattr(world, event)(number)
    world.check_outcome()


@pytest.mark.cluster_cache
@pytest.mark.parametrize("layout", ["full", "two-states-and-a-window"])
@pytest.mark.parametrize("fault", ["node", "store process", "client"])
def test_a_kill_at_any_step_of_a_load_and_its_writes_changes_no_answer(layout, fault):
    """The request loads a prefix and writes the rest. Afterwards a new node uses what is stored."""
    options = {"layout": LAYOUTS[layout], "blocks": 60, "budget": 16}
    earlier, wanted, later = start(**options), request(22, 3), request(26, 2)
    earlier.submit(request(17, 1))
    earlier.settle()
    for steps in range(1000):
        cluster = start(dict(earlier.entries), **options)
        sequence, left = cluster.submit(wanted), iter(range(steps, -1, -1))
        cluster.settle(until=lambda left=left: not next(left))
        if not cluster.next_events():
            break
        if fault == "store process":
            cluster.fail_calls("mixed-0", steps % 2)
            cluster.settle()
            assert answer(sequence) == expected(wanted)
        if fault == "client":
            cluster.dispatcher.withdraw(sequence)
            cluster.flush_router()
            cluster.settle(until=lambda c=cluster: not c.nodes["mixed-0"].scheduler.loading)
            cluster.tick()  # which cancels a load that nobody waits for
            cluster.settle()
        if fault != "node":
            cluster.assert_idle()
        restarted = start(cluster.entries, **options)
        again = restarted.submit(later)
        restarted.settle()
        assert answer(again) == expected(later)
        assert again.hits.store >= 8
    assert sequence.hits.store >= 8
    assert steps > 30

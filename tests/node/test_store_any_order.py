"""Hypothesis drives the KV store through its own faults, and those of peer reads and moves."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from baton.core.kv_sources import PrefixSource
from baton.core.kv_store import StoreOp
from baton.core.messages import Command, CommandType
from baton.core.rates import STORE
from baton.kv_cache.tiers.host import SwapPolicy
from baton_cli.planner.simulation.harness import ROUTER
from tests.node.test_any_order import NAMES, TRANSPORTS
from tests.node.test_moves_any_order import MovingWorld
from tests.node.test_peer_reads_any_order import EVENTS, MAX_LEN, ReadingWorld
from tests.node.test_store import LAYOUTS, start
from tests.support.fake_store import StoringCluster
from tests.support.fakes import answer, expected, request
from tests.support.moves import DrainingCluster

STORE_FAULTS = ["hang_store", "kill_store_process", "evict_entry", "pass_load_deadline"]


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

    def store_episode(self, n):
        """Has faults come at a random step of a read from the store, or of a write to it."""
        cluster, choose = self.cluster, self._random.randrange
        self.submit(choose(10_000))
        self._go_on(choose(400))
        for node in cluster.nodes.values() if n % 2 else ():
            node.scheduler.reset_caches()  # so that only the store has the prompts
        self.follow_up(choose(10_000))
        self._go_on(400, until=self._random.choice([StoreOp.READ, StoreOp.READ, StoreOp.WRITE]))
        for event in self._random.choices([*EVENTS, "reset", *STORE_FAULTS * 6], k=choose(4)):
            self._go_on(choose(8))
            getattr(self, event)(choose(10_000))
        self._go_on(choose(200))
        cluster.frozen.clear()
        cluster.hung.clear()

    def _go_on(self, steps, until=None):
        for _ in range(steps):
            moves = self.cluster.next_events()
            calls = [each[1] for move, each in moves if move == self.cluster.use_store]
            if not moves or any(call.command.op is until for call in calls):
                return
            move, argument = self._random.choice(moves)
            move(argument)

    def _busy_node(self, n):
        busy = [name for name in self.cluster.nodes if self.cluster.calls[name]]
        names = busy or list(self.cluster.nodes)
        return names[n % len(names)]

    def hang_store(self, n):
        self.cluster.hung.add(self._busy_node(n))

    def kill_store_process(self, n):
        self.cluster.fail_calls(self._busy_node(n), n // 4 % 2)

    def evict_entry(self, n):
        calls = self.cluster.calls[self._busy_node(n)]
        if keys := [key for call in calls for key in call.command.keys]:
            self._entries.pop((keys[n // 2 % len(keys)], n % 2), None)

    def pass_load_deadline(self, n):
        self.cluster.tick(5.0)

    def reset(self, n):
        self.cluster.send(ROUTER, NAMES[n % 4], [Command(0, CommandType.RESET_CACHE)])

    def check_outcome(self):
        self.cluster.hung.clear()
        super().check_outcome()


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
    """The whole cluster is killed in the middle of its work, and another starts on its store."""
    entries, options = {}, (layout, transports, budget, caching, miss_period, 0, lora)
    for episodes in (3, 6):
        world = StoringWorld(entries, seed, *options)
        for number in range(episodes):
            world.store_episode(number)
    world.check_outcome()


class DrainingStoringCluster(StoringCluster, DrainingCluster):
    """Its nodes drain and leave, and have a store."""


class MovingStoringWorld(MovingWorld, StoringWorld):
    """Sequences move, and the router names all sources."""

    def make_cluster(self, nodes):
        return DrainingStoringCluster(nodes, self._entries)


@pytest.mark.cluster_cache
@pytest.mark.parametrize("layout", ["full", "two-states-and-a-window"])
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_what_moving_sequences_leave_in_the_store_changes_no_answer(layout, seed):
    entries, options = {}, (LAYOUTS[layout], ("mapped",), 6, (3, True, SwapPolicy()), 5, 0, (0, 1))
    for _ in range(2):
        world = MovingStoringWorld(3, entries, seed, *options)
        for _ in range(4):
            world.episode(["kill_in_move", "kill_store_process", "evict_entry"])
        world.restore(NAMES)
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

"""Hypothesis drains nodes among the faults of `test_any_order.py`, so that sequences move."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from baton.core.liveness import MOVE_TIMEOUT_S
from baton.core.messages import CommandType
from baton.kv_cache.tiers.host import SwapPolicy
from baton.node.lifecycle import DRAINING_REASON
from tests.node.test_any_order import NAMES, TRANSPORTS
from tests.node.test_peer_reads_any_order import ReadingWorld
from tests.support.fakes import LAYOUT, STATE_LAYOUTS, WINDOW_LAYOUTS
from tests.support.moves import DrainingCluster

SURVIVOR = "decode-1"  # it is never killed and never leaves
NO_FAULTS = ["advance", "abort", "drain", "follow_up"]
FAULTS = "lose delay repeat deliver_late cut fail_or_hang_read freeze_source replace_adapter"
EVENTS = [*NO_FAULTS, *FAULTS.split(), "kill_in_move", "reset_cache", "pass_deadline"]


class MovingWorld(ReadingWorld):
    """Nodes drain, change roles and leave while they compute. The router names all sources."""

    def __init__(self, pool_scale, *settings):
        self.pool_scale = pool_scale
        super().__init__(*settings)

    def make_cluster(self, nodes):
        return DrainingCluster(nodes)

    def episode(self, events):
        """Drains a node under some requests, and has `events` come at random steps after that."""
        cluster, choose = self.cluster, self._random.randrange
        self.restore(["prefill-1", "decode-0", SURVIVOR])
        for _ in range(choose(1, 4)):
            self._random.choice((self.submit, self.follow_up))(choose(10_000))
        self._step(choose(10, 120))
        self.drain(choose(10_000))
        if not choose(3):
            cluster.settle_but_for_steps()
        for event in self._random.choices(events, k=choose(4)):
            self._step(choose(20))
            getattr(self, event)(choose(10_000))
        if choose(3):
            cluster.settle()
            cluster.frozen.clear()

    def restore(self, names):
        for name in filter(self.cluster.nodes.__contains__, names):
            self.cluster.command(name, CommandType.UNDRAIN)
            self.cluster.set_role(name, "mixed")

    def drain(self, n):
        """Ends the grace period of a node that has sequences, by any of the three means."""
        cluster = self.cluster
        if busy := [name for name, node in cluster.nodes.items() if not node.scheduler.is_idle]:
            name, means = busy[n % len(busy)], n // 12 % 16
            if means == 0 and name != SURVIVOR:
                cluster.command(name, CommandType.LEAVE)
            elif means < 5:
                cluster.set_role(name, "prefill")
            else:
                cluster.command(name, CommandType.DRAIN)

    def kill_in_move(self, n):
        """Kills the source or the reader of a move that has no token yet."""
        attempts = [attempt for each in self.sequences for attempt in each.record.attempts]
        if moving := [a for a in attempts if a.moved_from and a.first_token_s is a.ended_s is None]:
            name = (moving[-1].moved_from, moving[-1].decode_node)[n % 2]
            if name != SURVIVOR and name in self.cluster.nodes:
                self.cluster.kill(name)

    def reset_cache(self, n):
        self.cluster.command(NAMES[n % 4], CommandType.RESET_CACHE)

    def pass_deadline(self, n):
        self.cluster.tick(MOVE_TIMEOUT_S)

    def _step(self, count):
        for _ in range(count):
            if moves := self.cluster.next_events():
                move, argument = self._random.choice(moves)
                move(argument)


worlds = st.builds(
    MovingWorld,
    st.sampled_from([3, 3, 1]),
    st.integers(0, 2**32),
    st.sampled_from([LAYOUT, LAYOUT, *WINDOW_LAYOUTS.values(), *STATE_LAYOUTS.values()]),
    st.sampled_from(TRANSPORTS),
    st.integers(2, 9),
    st.tuples(
        st.sampled_from([0, 3, 60]),
        st.booleans(),
        st.builds(SwapPolicy, st.sampled_from([0, 4]), st.sampled_from([0, 20])),
    ),
    st.sampled_from([0, 0, 2, 5]),
    st.sampled_from([0, 4]),
    st.tuples(st.sampled_from([0, 0, 0, 2]), st.sampled_from([1, 100])),
)


def play(world, events):
    for _ in range(8):
        world.episode(events)
    world.restore(NAMES)


@pytest.mark.cluster_cache
@settings(max_examples=30, phases=[Phase.generate])  # a history takes minutes to shrink
@given(worlds)
def test_no_history_of_moves_changes_an_answer_or_leaks_a_block(world):
    play(world, EVENTS)
    world.check_outcome()


@pytest.mark.cluster_cache
@settings(max_examples=15, phases=[Phase.generate])
@given(worlds)
def test_with_no_fault_a_move_needs_no_deadline_and_counts_as_no_failure(world):
    play(world, NO_FAULTS)
    world.cluster.settle()
    world.cluster.assert_idle()
    for sequence in world.sequences:
        attempts = sequence.record.attempts
        # A prefill node that leaves may exit before its commit has reached the decode node.
        assert sequence.node_crashes <= sum(
            a.prefill_node in world.cluster.exited for a in attempts
        )
        assert {a.error for a in attempts if a.moved_from} <= {None, DRAINING_REASON}
        assert sequence.failures == 0
        assert sequence.finish_reason
    world.check_outcome()

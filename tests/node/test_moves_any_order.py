"""Hypothesis drains nodes among the faults of `test_any_order.py`, so that sequences move."""

import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from baton.core.liveness import MOVE_TIMEOUT_S
from baton.core.messages import CommandType
from baton.kv_cache.tiers.host import SwapPolicy
from baton.node.lifecycle import DRAINING_REASON
from tests.node.test_any_order import TRANSPORTS
from tests.node.test_peer_reads_any_order import ReadingWorld
from tests.support.fakes import LAYOUT, STATE_LAYOUTS, WINDOW_LAYOUTS
from tests.support.moves import DrainingCluster

SURVIVOR = "decode-1"  # it is never killed and never leaves


def _generates(node):
    return any(len(each.token_ids) > each.request.prompt_len for each in node.scheduler.running)


class MovingWorld(ReadingWorld):
    """Nodes drain, change roles and leave while they generate. The router names all sources."""

    def __init__(self, pool_scale, *settings):
        self.pool_scale = pool_scale
        super().__init__(*settings)

    def make_cluster(self, nodes):
        cluster = DrainingCluster(nodes)
        cluster.set_role("prefill-1", "mixed")
        return cluster

    def generate(self, n):
        """Runs until a few more tokens have arrived."""
        wanted = self._num_tokens() + 1 + n % 3
        self.cluster.settle(until=lambda: self._num_tokens() >= wanted)

    def drain(self, n):
        """Drains a node that generates, by any of the three means, and undrains the others."""
        cluster = self.cluster
        if not (busy := [name for name, node in cluster.nodes.items() if _generates(node)]):
            return
        name, grace_s = busy[n % len(busy)], (0, 0, 0, 1)[n // 4 % 4]
        self._undrain(cluster.nodes.keys() - {name})
        if n // 16 % 8 == 0 and name != SURVIVOR:
            cluster.command(name, CommandType.LEAVE, grace_s)
        elif n // 16 % 8 < 3:
            cluster.set_role(name, "prefill" if self._decodes(name) else "decode", grace_s)
        else:
            cluster.command(name, CommandType.DRAIN, grace_s)

    def promote(self, n):
        if idle := [name for name in self.cluster.nodes if not self._decodes(name)]:
            self.cluster.set_role(idle[n % len(idle)], ("decode", "mixed")[n // 4 % 2])

    def kill_in_move(self, n):
        """Kills the source or the reader of a move that has no token yet."""
        attempts = [attempt for each in self.sequences for attempt in each.record.attempts]
        if moving := [a for a in attempts if a.moved_from and a.first_token_s is a.ended_s is None]:
            name = (moving[-1].moved_from, moving[-1].decode_node)[n % 2]
            if name != SURVIVOR and name in self.cluster.nodes:
                self.cluster.kill(name)

    def pass_deadline(self, n):
        self.cluster.tick(MOVE_TIMEOUT_S)

    def check_outcome(self):
        cluster = self.cluster
        cluster.frozen.clear()
        self._undrain(cluster.nodes)
        cluster.set_role(SURVIVOR, "mixed")
        super().check_outcome()

    def _undrain(self, names):
        for name in sorted(names):
            self.cluster.command(name, CommandType.UNDRAIN)

    def _decodes(self, name):
        return self.cluster.nodes[name].core.info.role != "prefill"

    def _num_tokens(self):
        return sum(len(sequence.tokens) for sequence in self.sequences)


WORK = ["advance", "advance", "run", "generate"] * 5 + ["submit", "follow_up", *["drain"] * 4] * 2
FAULTS = (
    "abort lose delay repeat deliver_late cut fail_or_hang_read freeze_source thaw thaw "
    "kill_in_move kill_in_move reset_cache replace_adapter pass_deadline"
)

worlds = st.builds(
    MovingWorld,
    st.sampled_from([3, 3, 1]),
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


def play(world, events, seed):
    history = random.Random(seed)
    for event in history.choices(events, k=200):
        getattr(world, event)(history.randrange(10_000))


@pytest.mark.cluster_cache
@settings(max_examples=40, phases=[Phase.generate])  # a history takes minutes to shrink
@given(world=worlds, seed=st.integers(0, 2**32))
def test_no_history_of_moves_changes_an_answer_or_leaks_a_block(world, seed):
    play(world, [*WORK, "promote", *FAULTS.split()], seed)
    world.check_outcome()


@pytest.mark.cluster_cache
@settings(max_examples=20, phases=[Phase.generate])
@given(world=worlds, seed=st.integers(0, 2**32))
def test_with_no_fault_a_move_needs_no_deadline_and_counts_as_no_failure(world, seed):
    play(world, [*WORK, "promote", "abort"], seed)
    for name in world.cluster.nodes:
        world.cluster.command(name, CommandType.UNDRAIN)
    world.cluster.set_role(SURVIVOR, "mixed")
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

"""Hypothesis drives peer reads through the faults of `test_any_order.py`, between any two nodes."""

import random
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from baton.core.kv_sources import PrefixSource
from baton.core.kv_transfer import TransferTimedOut
from baton.core.messages import Command, CommandType
from baton.core.packed_ids import pack
from baton.kv_cache.tiers.host import SwapPolicy
from baton_cli.planner.simulation.harness import ROUTER
from tests.node.test_any_order import FAULTS, NAMES, TRANSPORTS, World
from tests.support.fakes import LAYOUT, STATE_LAYOUTS, WINDOW_LAYOUTS, answer
from tests.support.peer_reads import ReadingCluster

MAX_LEN = 48


class ReadingWorld(World):
    """Requests repeat and continue earlier ones, and most name sources that the router did not."""

    def __init__(self, *settings):
        self._random = random.Random(0)
        super().__init__(*settings)

    def make_cluster(self, nodes):
        return ReadingCluster(nodes, self._choose_sources)

    def _choose_sources(self, node, submit):
        if not (count := self._random.randrange(4)):
            return submit.sources
        ends, timeouts_s = (MAX_LEN, MAX_LEN, self._random.randrange(MAX_LEN)), (0, 3, 100)
        names = self._random.sample([*NAMES, "gone"], count + 1)
        return [
            PrefixSource(name, self._random.choice(ends), self._random.choice(timeouts_s))
            for name in names
        ]

    def follow_up(self, n):
        """Submits an earlier prompt again, with some of its answer, once or several times."""
        if not self.sequences:
            return
        earlier = self.sequences[-1 - n % min(len(self.sequences), 8)]
        wanted = earlier.request
        if wanted.adapter and wanted.adapter.digest not in self.adapters:
            return
        for copy in range(1 + n // 8 % 3):
            added = [*answer(earlier)[: n // 3 % 30], *[copy] * (n // 5 % 6)]
            prompt = pack([*wanted.token_ids[: wanted.prompt_len], *added][: MAX_LEN - 12])
            params = replace(wanted.params, max_tokens=1 + n % 11, seed=len(self.sequences))
            again = replace(wanted, token_ids=prompt, prompt_len=len(prompt), params=params)
            self.sequences += self.cluster.submit_choices(again, (1, 1, 1, 2)[n // 11 % 4])

    def run(self, n):
        """Lets much happen, so that there is something cached, but stops at a read in flight."""
        for _ in range(8):
            self.advance(n := n * 7 % 10_007)
            if any(node.reads for node in self.cluster.nodes.values()):
                return

    def cut(self, n):
        if node := self.cluster.nodes.get(writer := NAMES[n // 4 % 4]):
            node.transport = node.handle.addresses[n // 16 % len(node.handle.addresses)].transport
        self.cluster.close_stream((NAMES[n % 4], writer))

    def fail_or_hang_read(self, n):
        if sources := [name for name, node in self.cluster.nodes.items() if node.reads]:
            name = sources[n // 2 % len(sources)]
            if n % 2:
                self.cluster.serve_read(name, error="it failed part of the way")
            else:
                transfer, _ = self.cluster.nodes[name].reads[0]
                self.cluster.handle_events(name, [TransferTimedOut(transfer.number, "it hangs")])

    def freeze_source(self, n):
        """Freezes a node whose write is still to come, until the reader has given up."""
        if sources := [name for name, node in self.cluster.nodes.items() if node.reads]:
            self.cluster.frozen.add(sources[n % len(sources)])
            self.cluster.tick(5.0)

    def thaw(self, n):
        self.cluster.frozen.clear()

    def reset_cache(self, n):
        if n % 8 < 4:
            self.cluster.send(ROUTER, NAMES[n % 4], [Command(0, CommandType.RESET_CACHE)])


READ_EVENTS = "fail_or_hang_read freeze_source thaw thaw reset_cache replace_adapter"
EVENTS = (
    ["advance", "run", "run"] * 8
    + ["submit", "follow_up", "follow_up"] * 2
    + FAULTS.split()
    + READ_EVENTS.split()
)


@pytest.mark.cluster_cache
@settings(max_examples=50, phases=[Phase.generate])  # a history takes minutes to shrink
@given(
    layout=st.sampled_from([LAYOUT, LAYOUT, *WINDOW_LAYOUTS.values(), *STATE_LAYOUTS.values()]),
    transports=st.sampled_from(TRANSPORTS),
    budget=st.integers(2, 9),
    caching=st.tuples(
        st.sampled_from([0, 3, 60]),
        st.sampled_from([True, True, True, False]),
        st.builds(SwapPolicy, st.sampled_from([0, 4]), st.sampled_from([0, 20])),
    ),
    miss_period=st.sampled_from([0, 0, 2, 5]),
    multiple=st.sampled_from([0, 4]),
    lora=st.tuples(st.sampled_from([0, 0, 0, 2]), st.sampled_from([1, 100])),
    seed=st.integers(0, 2**32),
)
def test_no_history_of_peer_reads_changes_an_answer_or_leaks_a_block(
    layout, transports, budget, caching, miss_period, multiple, lora, seed
):
    world = ReadingWorld(layout, transports, budget, caching, miss_period, multiple, lora)
    history = random.Random(seed)  # Hypothesis's own lists repeat a few events, and read too little
    for event in history.choices(EVENTS, k=200):
        getattr(world, event)(history.randrange(10_000))
    world.check_outcome()

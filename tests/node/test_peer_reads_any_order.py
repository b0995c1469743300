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
EVENTS = [*FAULTS.split(), *["fail_or_hang_read", "freeze_source", "advance"] * 3]
EVENTS += "submit", "follow_up", "replace_adapter"


class ReadingWorld(World):
    """Requests repeat and continue earlier ones, and most name sources that the router did not."""

    def __init__(self, seed, *settings):
        self._random = random.Random(seed)
        super().__init__(*settings)

    def make_cluster(self, nodes):
        return ReadingCluster(nodes, self._choose_sources)

    def _choose_sources(self, node, submit):
        if not (count := self._random.randrange(4)):
            return submit.sources
        ends, timeouts_s = (MAX_LEN, MAX_LEN, self._random.randrange(MAX_LEN)), (0, 3, 100)
        names = self._random.sample([*NAMES, "gone"], count + 2)
        return [
            PrefixSource(name, self._random.choice(ends), self._random.choice(timeouts_s))
            for name in names
        ]

    def follow_up(self, n):
        """Submits an earlier prompt again, with some of its answer, once or several times."""
        if not self.sequences:
            return
        earlier = self.sequences[-1 - n % min(len(self.sequences), 4)]
        wanted = earlier.request
        if wanted.adapter and wanted.adapter.digest not in self.adapters:
            return
        for copy in range((1, 1, 3)[n // 8 % 3]):
            added = [*answer(earlier)[: n // 3 % 30], *[copy] * (n // 5 % 6)]
            prompt = pack([*wanted.token_ids[: wanted.prompt_len], *added][: MAX_LEN - 12])
            params = replace(wanted.params, max_tokens=1 + n % 11, seed=len(self.sequences))
            again = replace(wanted, token_ids=prompt, prompt_len=len(prompt), params=params)
            self.sequences += self.cluster.submit_choices(again, (1, 1, 1, 2)[n // 11 % 4])

    def episode(self, n):
        """Starts requests that have KV to read, and has a fault come while a read is under way."""
        cluster, choose = self.cluster, self._random.randrange
        if n % 3 == 0 or not self.sequences:
            self.submit(choose(10_000))
            cluster.settle()
        for name in self._random.sample(NAMES, choose(3)):
            cluster.send(ROUTER, name, [Command(0, CommandType.RESET_CACHE)])
        self.follow_up(choose(10_000))
        for _ in range(choose(1, 300)):
            if not (moves := cluster.next_events()) or self._sources():
                break
            move, argument = self._random.choice(moves)
            move(argument)
        for event in self._random.choices(EVENTS, k=choose(4)):
            getattr(self, event)(choose(10_000))
        if n % 2:
            cluster.settle()
            cluster.frozen.clear()

    def _sources(self):
        return [name for name, node in self.cluster.nodes.items() if node.reads]

    def cut(self, n):
        if node := self.cluster.nodes.get(writer := NAMES[n // 4 % 4]):
            node.transport = node.handle.addresses[n // 16 % len(node.handle.addresses)].transport
        self.cluster.close_stream((NAMES[n % 4], writer))

    def fail_or_hang_read(self, n):
        if sources := self._sources():
            name = sources[n // 2 % len(sources)]
            if n % 2:
                self.cluster.serve_read(name, error="it failed part of the way")
            else:
                transfer, _ = self.cluster.nodes[name].reads[0]
                self.cluster.handle_events(name, [TransferTimedOut(transfer.number, "it hangs")])

    def freeze_source(self, n):
        """Freezes a node whose write is still to come, until the reader has given up."""
        if sources := self._sources():
            self.cluster.frozen.add(sources[n % len(sources)])
            self.cluster.tick(5.0)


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
    world = ReadingWorld(seed, layout, transports, budget, caching, miss_period, multiple, lora)
    for number in range(12):
        world.episode(number)
    world.check_outcome()

"""The router's histogram of the time between tokens."""

from itertools import pairwise

from baton.telemetry.metrics import Histogram
from tests.support.fakes import FakeCluster, FakeNode, request


def test_the_histogram_has_each_choices_gaps_including_the_one_across_a_replay():
    cluster = FakeCluster([FakeNode(name) for name in ("prefill-0", "decode-0", "decode-1")])
    sequences = [*cluster.submit_choices(request(5, 12), 2), cluster.submit(request(9, 12))]
    times_s = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        sequence.on_update = lambda sequence=sequence: times_s[sequence].append(cluster.now_s)

    def run(until):
        cluster.now_s += 0.25
        return until()

    cluster.settle(lambda: run(lambda: len(sequences[0].tokens) > 3))
    cluster.kill(sequences[0].record.attempts[0].decode_node)
    cluster.now_s += 600
    cluster.settle(lambda: run(lambda: False))
    wanted, stats = Histogram(), cluster.dispatcher.token_stats
    for earlier_s, later_s in (pair for each in times_s.values() for pair in pairwise(each)):
        wanted.observe(later_s - earlier_s)
    assert (sum(wanted.counts), stats.replays) == (3 * 11, 1)
    assert wanted.total > 2 * 600
    assert vars(stats.between_tokens) == vars(wanted)

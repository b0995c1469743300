from itertools import pairwise

import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from baton.telemetry.metrics import SECONDS_BUCKETS, Histogram, MetricsPage
from tests.support.fakes import FakeCluster, FakeNode, request
from tests.support.scrapes import Scrape

VALUES = st.sampled_from([0, 0.5, 1, 3, 3.25, 1000, 4096])  # on bounds, between and beyond them


@given(st.lists(st.tuples(VALUES, st.integers(1, 4))))
def test_a_histogram_reads_like_the_librarys(observations):
    registry, ours, page = prometheus_client.CollectorRegistry(), Histogram(), MetricsPage()
    theirs = prometheus_client.Histogram("gap", "", buckets=SECONDS_BUCKETS, registry=registry)
    for value, times in observations:
        ours.observe(value, times)
        for _ in range(times):
            theirs.observe(value)
    page.histogram("gap", "", ours)
    wanted = Scrape(prometheus_client.generate_latest(registry).decode()).samples
    assert Scrape(page.render().decode()).samples == [s for s in wanted if s.name != "gap_created"]


def test_gaps_are_those_that_each_choice_saw_a_replay_included():
    cluster = FakeCluster([FakeNode(name) for name in ("prefill-0", "decode-0", "decode-1")])
    sequences = [*cluster.submit_choices(request(5, 12), 2), cluster.submit(request(9, 12))]
    times_s = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        sequence.notify = lambda sequence=sequence: times_s[sequence].append(cluster.now_s)

    def run(until):
        cluster.now_s += 0.25
        return until()

    cluster.settle(lambda: run(lambda: len(sequences[0].tokens) > 3))
    cluster.kill(sequences[0].record.attempts[0].decode_node)
    cluster.now_s += 600
    cluster.settle(lambda: run(lambda: False))
    wanted, tally = Histogram(), cluster.dispatcher.token_stats
    for earlier_s, later_s in (pair for each in times_s.values() for pair in pairwise(each)):
        wanted.observe(later_s - earlier_s)
    assert (sum(wanted.counts), tally.replays) == (3 * 11, 1)
    assert wanted.total > 2 * 600
    assert vars(tally.between_tokens) == vars(wanted)


def test_a_label_stays_text():
    page, version = MetricsPage(), 'a"} 1\nb\\'
    page.gauge("weights", "", 1, version=version)
    [sample] = Scrape(page.render().decode()).samples
    assert sample.labels == {"version": version}

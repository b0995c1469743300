import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from baton.telemetry.metrics import SECONDS_BUCKETS, Histogram, MetricsPage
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


def test_a_label_stays_text():
    page, version = MetricsPage(), 'a"} 1\nb\\'
    page.gauge("weights", "", 1, version=version)
    [sample] = Scrape(page.render().decode()).samples
    assert sample.labels == {"version": version}

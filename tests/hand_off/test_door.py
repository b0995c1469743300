"""Drains, and requests under which nodes die."""

import pytest

from baton.core.errors import RequestError
from baton.core.messages import Command, Verb
from baton.core.settings import RouterSettings
from router.job import Job, Record
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request


def cluster_of(names, **settings):
    return FakeCluster([FakeNode(name) for name in names.split()], RouterSettings(**settings))


def tell(cluster, name, verb, grace_s=0.0):
    cluster.dispatcher.send(cluster.dispatcher.nodes[name], Command(1, verb, grace_s))
    cluster.flush_router()


def places(job):
    return [attempt.decode_node for attempt in job.record.attempts]


@pytest.mark.parametrize(("grace_s", "attempts"), [(0, 2), (5, 1)])
def test_a_drain_finishes_what_its_grace_allows_and_hands_back_the_rest(grace_s, attempts):
    cluster = cluster_of("mixed-0 mixed-1")
    job = cluster.submit(request(5, 30))
    cluster.settle(until=lambda: job.tokens)
    [drained] = places(job)
    tell(cluster, drained, Verb.DRAIN, grace_s)
    later = [cluster.submit(request(5, 2)) for _ in range(2)]
    cluster.settle()
    assert (answer(job), len(places(job)), job.deaths) == (expected(job.request), attempts, 0)
    assert all(places(each) not in ([], [drained]) for each in later)
    assert not cluster.nodes[drained].wants_exit
    cluster.assert_idle()


def test_undraining_serves_those_who_waited():
    cluster = cluster_of("mixed-0")
    tell(cluster, "mixed-0", Verb.DRAIN)
    job = cluster.submit(request(5, 3))
    cluster.settle()
    assert not cluster.dispatcher.can_serve
    tell(cluster, "mixed-0", Verb.UNDRAIN)
    cluster.settle()
    assert answer(job) == expected(job.request)


def test_a_leaving_prefill_node_exits_once_its_writes_have_ended():
    cluster = cluster_of("prefill-0 decode-0")
    job, node = cluster.submit(request(30, 3)), cluster.nodes["prefill-0"]
    cluster.settle(until=lambda: node.writes)
    tell(cluster, "prefill-0", Verb.LEAVE)
    cluster.settle(until=lambda: node.wants_exit)
    assert (node.wants_exit, list(node.writes)) == (True, [])
    cluster.settle()
    assert answer(job) == expected(job.request)


def kill_under(cluster, job):
    tokens, attempts = len(job.tokens), len(places(job))
    cluster.settle(until=lambda: len(job.tokens) > tokens)
    cluster.kill(places(job)[-1])
    cluster.settle(until=lambda: job.error or len(places(job)) > attempts)


@pytest.mark.parametrize("kills_again", [False, True])
def test_after_two_deaths_a_request_runs_alone_and_fails_only_on_a_third(kills_again):
    cluster = cluster_of("mixed-0 mixed-1 mixed-2 mixed-3")
    suspect = cluster.submit(request(5, 50))
    kill_under(cluster, suspect)
    kill_under(cluster, suspect)
    others = [cluster.submit(request(5, 9, seed=seed)) for seed in range(4)]
    tokens, node = len(suspect.tokens), cluster.nodes[places(suspect)[-1]]
    cluster.settle(until=lambda: len(suspect.tokens) > tokens)
    assert (len(node.scheduler.running), node.machine.status().state) == (1, "isolated")
    if kills_again:
        cluster.kill(node.info.id)
    cluster.settle()
    assert [answer(job) for job in others] == [expected(job.request) for job in others]
    assert not any(job.deaths for job in others)
    if kills_again:
        assert (suspect.error.status, len(places(suspect))) == (500, 3)
    else:
        assert answer(suspect) == expected(suspect.request)
        assert node.machine.status().state == "ready"


def test_deaths_of_prefill_nodes_count_too():
    cluster = cluster_of("prefill-0 prefill-1 prefill-2 decode-0")
    job = cluster.submit(request(30, 3))
    for deaths in (1, 2):
        node = cluster.nodes[job.record.attempts[-1].prefill_node]
        cluster.settle(until=lambda node=node: node.writes)
        cluster.kill(node.info.id)
        cluster.settle(until=lambda deaths=deaths: len(places(job)) > deaths)
    cluster.settle()
    assert (job.deaths, job.record.attempts[-1].prefill_node) == (2, None)
    assert answer(job) == expected(job.request)


def test_a_prefill_node_that_only_the_decode_node_has_lost_has_not_died():
    cluster = cluster_of("prefill-0 prefill-1 prefill-2 decode-0")
    job = cluster.submit(request(9, 3))
    for attempts in (1, 2, 3):
        name = job.record.attempts[-1].prefill_node
        assert name, "it was isolated"
        cluster.settle(until=lambda name=name: cluster.nodes[name].launched)
        cluster.cut(("decode-0", name))
        cluster.settle(until=lambda attempts=attempts: len(places(job)) > attempts)
    cluster.settle()
    assert (answer(job), places(job)) == (expected(job.request), ["decode-0"] * 4)


def test_a_request_that_kills_nodes_before_they_answer_is_stopped_too():
    cluster = cluster_of(" ".join(f"mixed-{i}" for i in range(8)))
    job = cluster.submit(request(5, 3))
    while cluster.nodes and not job.error:
        attempts = len(places(job))
        cluster.kill(places(job)[-1])
        cluster.settle(until=lambda attempts=attempts: len(places(job)) > attempts)
    assert (len(cluster.nodes), job.error.status) == (2, 500)


@pytest.mark.parametrize(("stuck_blocks", "queued"), [(2, 0), (15, 1)])
def test_a_write_that_never_ends_keeps_no_node_isolated(stuck_blocks, queued):
    cluster = cluster_of("prefill-0 decode-0")
    cluster.kill("decode-0")
    node = cluster.nodes["prefill-0"]
    node.scheduler.pool.allocate(stuck_blocks)
    cluster.tick()
    cluster.settle()
    job = Job(request(5, 3), Record("id", 5), lambda: None, deaths=2)
    cluster.dispatcher.enqueue(job)
    cluster.flush_router()
    cluster.settle()
    assert answer(job) == ([] if queued else expected(job.request))
    assert (cluster.dispatcher.queued, node.machine.status().state) == (queued, "ready")


def test_a_full_queue_and_a_long_wait_under_load_are_429s():
    cluster = cluster_of("mixed-0", max_queued_requests=2, max_waiting_time=1)
    jobs = [cluster.submit(request(50, 5)) for _ in range(3)]
    with pytest.raises(RequestError, match="2 requests are waiting") as refusal:
        cluster.dispatcher.check_room()
    cluster.dispatcher.tick(1), cluster.dispatcher.tick(1)
    assert [refusal.value.status, jobs[1].error.status, jobs[0].error] == [429, 429, None]

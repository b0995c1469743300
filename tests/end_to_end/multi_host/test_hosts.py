"""Two routers and 2 + 2 nodes that find each other through Redis, and talk over IPv6."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Semaphore

import openai
import pytest
import redis

from baton.client import Cluster
from tests.support import chaos
from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.rollouts import Stream, assert_serves
from tests.support.server import BATON, environment, eventually, tokens
from tests.support.traffic import expected_choices, seeded_bodies, stream_answer

pytestmark = pytest.mark.model

NODES = ["prefill-0", "prefill-1", "decode-0", "decode-1"]


@pytest.fixture(scope="module")
def hosts(tiny_model, tmp_path_factory):
    """Redis comes up last."""
    folder = tmp_path_factory.mktemp("hosts")
    with MultiHostCluster(tiny_model, RedisServer(folder), folder) as hosts:
        hosts.add_router("--host ::1 --slo ttft=1s,tpot=1s")
        for name in NODES:
            transport = "tcp" if name == "decode-0" else "auto"
            flags = f"--host ::1 --grace-period 0.1 --cache-transfer-protocol {transport}"
            hosts.add_node(name, flags)
        hosts.add_router()
        hosts.at_first = [
            [member.call(path)[0] for path in ("/ping", "/ready", "/health")]
            for member in (hosts.nodes["decode-1"].wait(), hosts.routers[0].wait())
        ]
        hosts.routers[1].wait()
        hosts.enter_context(hosts.redis)
        hosts.wait_until_ready()
        yield hosts


def test_members_live_before_they_are_ready(hosts):
    assert hosts.at_first == [[200, 503, 503]] * 2
    for member in (hosts.nodes["prefill-1"].wait(), *hosts.routers):
        assert [member.call(path)[0] for path in ("/ping", "/ready", "/health")] == [200] * 3


def test_a_request_is_handed_off_and_found_through_either_router(hosts, tiny_reference):
    first, second = hosts.routers
    answers = [first.complete([index] * 70) for index in range(4)]
    for index, answer in enumerate(answers):
        tiny_reference.assert_greedy([index] * 70, tokens(answer))
    first.wait_until_idle()
    eventually(lambda: second.call(f"/requests/{answers[0]['id']}")[0] == 200)
    attempts = [second.attempts(answer) for answer in answers]
    assert attempts == [first.attempts(answer) for answer in answers]
    assert {attempt["transport"] for [attempt] in attempts} == {"tcp", "shm"}
    assert second.call("/requests/none")[0] == 404


def test_nothing_is_lost_while_redis_is_down_or_has_no_leases(hosts):
    first, second = hosts.routers
    known = first.complete("a")
    eventually(lambda: second.call(f"/requests/{known['id']}")[0] == 200)
    logs = [router.log.count("lost the node") for router in hosts.routers]
    with redis.Redis.from_url(hosts.redis.url) as client:

        def leases():
            return [client.zcard(f"baton:default:{kind}") for kind in ("nodes", "routers")]

        client.flushall()
        for kind in ("nodes", "routers"):
            client.publish(f"baton:default:{kind}", "")
        assert second.attempts(first.complete("b"))
        hosts.redis.stop()
        assert second.attempts(first.complete("c"))
        assert first.call("/v1/pause", {})[0] == 503
        hosts.redis.start()
        eventually(lambda: leases() == [4, 2])
    assert [router.log.count("lost the node") for router in hosts.routers] == logs


def responses_of(router, key="ada"):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0).responses


def test_a_response_is_stored_for_every_router_and_is_served_without_redis(hosts):
    first, second = map(responses_of, hosts.routers)
    options = {"model": "tiny", "input": "Hi", "max_output_tokens": 3, "temperature": 0}
    made = first.create(**options)
    assert made.store
    assert second.retrieve(made.id) == made
    continued = second.create(**options, previous_response_id=made.id)
    assert len(first.input_items.list(continued.id).data) == 3
    hi, reference = {"role": "user", "content": "Hi"}, {"id": made.output[0].id}
    referring = second.create(**options | {"input": [hi, reference, hi]})
    assert referring.usage.input_tokens == continued.usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        responses_of(hosts.routers[1], "bob").retrieve(made.id)

    hosts.redis.stop()
    try:
        unstored = first.create(**options)
        *_, last = first.create(**options, stream=True)
        with pytest.raises(openai.InternalServerError, match="503"):
            first.create(**options, previous_response_id=made.id)
    finally:
        hosts.redis.start()
    for response in (unstored, last.response):
        assert (response.store, response.output_text) == (False, made.output_text)
    with pytest.raises(openai.NotFoundError):
        second.retrieve(made.id)
    assert second.create(**options).store


def test_a_drained_node_hands_its_stream_back_and_can_be_put_back(hosts):
    (router, other), body, begun = (
        hosts.routers,
        seeded_bodies(1, 0)[0] | {"max_tokens": 300},
        Event(),
    )
    assert other.call("/cluster/nodes/decode-1/drain", {})[1]["state"] == "draining"
    eventually(lambda: router.nodes()["decode-1"]["state"] == "draining")
    expected = stream_answer(router, body).choices
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(stream_answer, router, body, begun.set)
        assert begun.wait(60)
        assert router.call("/cluster/nodes/decode-0/drain?grace_s=0", {})[0] == 200
        eventually(lambda: router.get("/cluster")["queued"])
        assert [router.call(path)[0] for path in ("/ready", "/health")] == [200, 503]
        for name in ("decode-1", "decode-0"):
            assert router.call(f"/cluster/nodes/{name}/undrain", {})[1]["state"] == "ready"
    assert stream.result().choices == expected
    attempts = router.get(f"/requests/{stream.result().id}")["attempts"]
    assert [attempt["decode_node"] for attempt in attempts] == ["decode-0", "decode-1"]
    assert router.call("/cluster/nodes/none/drain", {})[0] == 404
    assert router.call("/cluster/nodes/decode-0/drain?grace_s=nan", {})[0] == 400
    hosts.wait_until_ready()


def test_roles_change_under_load_through_either_router_and_no_answer_does(hosts):
    (first, second), requests, chunks = hosts.routers, seeded_bodies(15, 3), Semaphore(0)
    expected, before = expected_choices(first, requests), first.nodes()
    changes = [
        (first, "decode-0", "prefill"),
        (second, "prefill-0", "decode"),
        (first, "decode-1", "prefill"),
        (second, "decode-0", "decode"),
    ]
    with ThreadPoolExecutor(5) as clients:
        streams = [
            clients.submit(stream_answer, hosts.routers[index % 2], body, chunks.release)
            for index, body in enumerate(requests)
        ]
        for router, name, role in changes:
            assert all(chunks.acquire(timeout=60) for _ in range(100))
            answer = router.call(f"/cluster/nodes/{name}/role", {"role": role, "grace_s": 0})
            assert answer == (200, {"id": name, "role": role, "state": "ready"})
    assert [stream.result().choices for stream in streams] == expected
    assert any(first.get(f"/requests/{stream.result().id}")["moves"] for stream in streams)

    [attempt] = second.attempts(second.complete("new roles"))
    assert attempt["prefill_node"] in ("prefill-1", "decode-1")
    assert attempt["decode_node"] in ("prefill-0", "decode-0")
    for name in ("decode-1", "prefill-0"):
        assert first.call(f"/cluster/nodes/{name}/role", {"role": name[:-2]})[0] == 200
    first.wait_until_idle()
    for name, node in first.nodes().items():
        assert all(node[key] == before[name][key] for key in ("role", "incarnation", "pids"))

    eventually(lambda: second.get("/cluster")["moves"] == first.get("/cluster")["moves"])
    moves = second.get("/cluster")["moves"]
    assert [(move["node"], move["to"]) for move in moves[:4]] == [each[1:] for each in changes]
    assert moves[0] == {
        "node": "decode-0",
        "from": "decode",
        "to": "prefill",
        "reason": "an operator asked for it",
        "at": pytest.approx(time.time(), abs=600),
        "state": "done",
    }
    assert first.get("/cluster")["wanted_nodes"].keys() == {"prefill", "decode", "mixed"}
    assert second.get("/cluster")["wanted_nodes"] is None  # it has no --slo


def test_two_routers_at_once_cannot_take_the_last_two_decode_nodes(hosts):
    names = "decode-0", "decode-1"
    calls = [
        router.send(f"/cluster/nodes/{name}/role", {"role": "prefill"})
        for router, name in zip(hosts.routers, names, strict=True)
    ]
    assert sorted(call.getresponse().status for call in calls) == [200, 409]
    for name in names:
        assert hosts.routers[0].call(f"/cluster/nodes/{name}/role", {"role": "decode"})[0] == 200
    hosts.wait_until_ready()


def test_the_status_has_a_row_for_each_node_and_the_rate_of_the_busy_one(hosts):
    router, command = hosts.routers[1], [*BATON, "status", "--url", hosts.routers[1].url]
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with router.send("/v1/completions", body).getresponse():
        output = subprocess.check_output(command, env=environment()).decode()
    title, _, *rows, hits, misses = output.splitlines()
    cache = router.get("/cluster")["cache"]
    assert f"of {sum(cache['tokens'].values()):,} prompt tokens (device " in hits
    assert misses.startswith(f"Cache misses: new {cache['misses']['new']}, diverged ")
    assert title == "tiny: serving, 0 queued"
    assert [row.split()[0] for row in rows] == sorted(NODES)
    [busy] = [row.split() for row in rows if row.split()[4] == "1"]
    assert 0 < int(busy[-2]) < 400  # a step takes 5 ms


def test_a_change_through_one_router_holds_for_the_other(hosts, tiny_model, tiny_reference):
    first, second = (Cluster(router.url) for router in hosts.routers)
    stream = Stream(hosts.routers[1], max_tokens=4000, n=32).begin()  # eight pools' worth
    pausing = hosts.routers[0].send("/v1/pause", {"mode": "wait"})
    eventually(lambda: second.is_paused)
    assert hosts.routers[1].call("/v1/resume", {})[0] == 409
    first.abort([stream.chunks[0]["id"]])
    assert (stream.end().last["finish_reason"], pausing.getresponse().status) == ("abort", 200)
    second.sleep(level=2)
    first.update_weights(tiny_reference.model.named_parameters(), "5", via="gloo", host="::1")
    second.update_weights(tiny_model)  # which the nodes that restart from here on must read
    first.wake()
    second.resume()
    hosts.wait_until_ready()
    for cluster in (first, second):
        assert_serves(cluster, tiny_reference, "6")


def test_short_chaos_changes_no_answer_and_leaks_no_block(hosts):
    waves = [
        [(chaos.kill, "decode-0"), (chaos.restart_redis, None), (chaos.freeze, "prefill-0")],
        [(chaos.terminate, "decode-1")],
    ]
    assert chaos.run(hosts, waves, seed=1)["replays"] > 0


def test_a_router_that_is_told_to_leave_finishes_its_stream_first(hosts):
    router, body, begun = hosts.routers.pop(), seeded_bodies(1, 0)[0], Event()
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(stream_answer, router, body, begun.set)
        assert begun.wait(60)
        router.process.terminate()
    assert len(stream.result().choices[0]["tokens"]) == body["max_tokens"]
    assert router.process.wait() == 0
    assert "Traceback" not in router.log


def test_a_responses_stream_survives_the_death_of_its_node(hosts):
    """It comes last, because it does not start the node again."""
    router, responses = hosts.routers[0], responses_of(hosts.routers[0])
    options = {"model": "tiny", "input": "Hi", "max_output_tokens": 400}
    options["extra_body"] = {"seed": 1, "ignore_eos": True}
    expected = responses.create(**options)
    with responses.stream(**options) as stream:
        events = [next(stream)]
        path = f"/requests/{events[0].response.id}"
        hosts.nodes.pop(router.get(path)["attempts"][0]["decode_node"]).signal_all(9)
        events += stream
    assert router.get(path)["replays"] == 1
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == expected.output_text
    assert responses.retrieve(events[0].response.id).output_text == expected.output_text

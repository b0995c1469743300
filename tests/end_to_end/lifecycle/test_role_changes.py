"""Role changes under `baton serve`. The tests run in order, on one cluster."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import pytest

from tests.support.hosts import with_faults
from tests.support.scrapes import scrape
from tests.support.server import Server, eventually, tokens

pytestmark = pytest.mark.model

FLAGS = "--prefill 1 --decode 2 --max-num-batched-tokens 32 --rebalance --slo ttft=1s,tpot=1s"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    variables = with_faults(tmp_path_factory.mktemp("roles"), STEP_S="0.005", BACK_OFF_S="0.01")
    with Server(tiny_model, FLAGS, **variables) as server:
        yield server


def roles(server):
    return {name: node["role"] for name, node in server.nodes().items()}


def change(server, name, body):
    return server.call(f"/cluster/nodes/{name}/role", body)


def test_a_load_of_prompts_gets_another_prefill_node_and_no_request_fails(server, tiny_reference):
    numbers, enough = count(), Event()

    def client():
        while True:
            prompt = [*divmod(next(numbers), 100), *[7] * 38]
            answer = server.complete(prompt, max_tokens=1)
            if enough.is_set():
                return prompt, tokens(answer)

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(client) for _ in range(8)]
        try:
            eventually(
                lambda: [m for m in server.get("/cluster")["moves"] if m["state"] == "done"], 180
            )
        finally:
            enough.set()
    for each in clients:
        tiny_reference.assert_greedy(*each.result())
    [move] = server.get("/cluster")["moves"]
    assert (move["from"], move["to"]) == ("decode", "prefill")
    assert "prefill" in move["reason"]
    assert sorted(roles(server).values()) == ["decode", "prefill", "prefill"]
    wanted = {s.labels["role"]: s.value for s in scrape(server).samples if "wanted" in s.name}
    assert wanted["prefill"] >= 1  # how many more depends on the machine
    assert (wanted["decode"], wanted["mixed"]) == (1, 0)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "role"),
        ({"role": "router"}, "'prefill', 'decode' or 'mixed'"),
        ({"role": "decode", "grace_s": -1}, "grace_s"),
        ({"role": "decode", "grace": 1}, "grace"),
        ("decode", "the body"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_field(server, body, words):
    status, answer = change(server, "prefill-0", body)
    assert (status, words in answer["error"]["message"]) == (400, True)


def test_the_last_decode_node_stays_and_a_role_that_a_node_has_is_no_change(server):
    [last] = [name for name, role in roles(server).items() if role == "decode"]
    status, answer = change(server, last, {"role": "prefill"})
    assert (status, "the last node that decodes" in answer["error"]["message"]) == (409, True)
    assert change(server, last, {"role": "decode"})[0] == 200
    assert change(server, "none", {"role": "decode"})[0] == 404
    assert len(server.get("/cluster")["moves"]) == 1


def test_a_node_that_restarts_gets_its_changed_role_back(server):
    assert change(server, "prefill-0", {"role": "decode"})[0] == 200
    for name in ("decode-0", "decode-1"):
        assert change(server, name, {"role": "prefill"})[0] == 200
    before = roles(server)
    os.kill(server.nodes()["prefill-0"]["pids"][0], signal.SIGKILL)
    eventually(lambda: "restarted" in server.get("/cluster")["moves"][-1]["reason"], 120)
    assert server.attempts(server.complete("a"))[-1]["decode_node"] == "prefill-0"
    assert roles(server) == before

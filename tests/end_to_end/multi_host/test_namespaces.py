"""A cluster on three hosts, which are network namespaces on one bridge."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from threading import Event

import pytest

from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.server import eventually
from tests.support.traffic import expected_choices, seeded_bodies, stream_answer, was_resumed

pytestmark = [pytest.mark.netns, pytest.mark.timeout(900)]

HUB, EAST, WEST = (f"baton-{os.getpid()}-{name}" for name in ("hub", "east", "west"))
LISTENING = {
    "east": (EAST, "--host :: --advertise-host 2001:db8::2"),
    "west": (WEST, "--host 0.0.0.0 --advertise-host 192.0.2.3"),
}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def enter(namespace):
    """For this thread, and the threads and processes that it starts."""
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@pytest.fixture
def network():
    """The test itself runs on the hub."""
    with ExitStack() as stack:
        for number, host in enumerate((HUB, EAST, WEST), 1):
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
            if host == HUB:
                ip(f"-n {HUB} link add wire type bridge")
            else:
                ip(f"link add wire netns {host} type veth peer name port{number} netns {HUB}")
                ip(f"-n {HUB} link set port{number} master wire up")
            ip(f"-n {host} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {host} address add 2001:db8::{number}/64 dev wire nodad")
            for device in ("lo", "wire"):
                ip(f"-n {host} link set {device} up")
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{HUB}") as hub:
            enter(hub)
            yield
            enter(home)


@pytest.fixture
def hosts(network, tiny_model, tmp_path):
    with (
        RedisServer(tmp_path, "192.0.2.1") as redis,
        MultiHostCluster(tiny_model, redis, tmp_path) as hosts,
    ):
        for side, (host, flags) in LISTENING.items():
            for role in ("prefill", "decode"):
                more = "--cache-transfer-protocol tcp --grace-period 0.1"
                hosts.add_node(f"{role}-{side}", f"{flags} {more}", ("ip", "netns", "exec", host))
        hosts.add_router().wait()
        hosts.wait_until_ready()
        yield hosts


@contextmanager
def load(router, cases):
    """Gives the answers so far. Each is checked against the undisturbed one."""
    answers, is_over = [], Event()

    def client(first):
        for body, expected in cycle(cases[first:] + cases[:first]):
            if is_over.is_set():
                return
            answers.append(streamed := stream_answer(router, body))
            assert streamed.choices == expected

    with ThreadPoolExecutor(6) as clients:
        outcomes = [clients.submit(client, 3 * index) for index in range(6)]
        try:
            eventually(lambda: len(answers) > 6)
            yield answers
        finally:
            is_over.set()
    for outcome in outcomes:
        outcome.result()
    assert any(was_resumed(router, streamed) for streamed in answers)


def cut_off_the_west(router):
    ip(f"-n {HUB} link set port3 nomaster")  # its link stays up, and its packets vanish
    eventually(lambda: list(router.nodes()) == ["decode-east", "prefill-east"], timeout_s=10)


def test_no_request_fails_in_a_partition_a_rolling_upgrade_or_the_loss_of_a_host(hosts):
    [router], requests = hosts.routers, seeded_bodies(20, seed=3)
    cases = list(zip(requests, expected_choices(router, requests), strict=True))

    with load(router, cases):
        cut_off_the_west(router)
        ip(f"-n {HUB} link set port3 master wire")
        hosts.wait_until_ready()
    router.wait_until_idle()

    with load(router, cases):
        for name in list(hosts.nodes):
            hosts.nodes[name].process.terminate()
            assert hosts.nodes[name].process.wait() == 0
            hosts.start_again(name, "--block-size 8")
            hosts.wait_until_ready()

    with load(router, cases) as answers:
        cut_off_the_west(router)
        so_far = len(answers)
        eventually(lambda: len(answers) > so_far + 20)
    [attempt] = router.attempts(router.complete([5] * 100))
    assert (attempt["prefill_node"], attempt["transport"]) == ("prefill-east", "tcp")
    router.wait_until_idle()

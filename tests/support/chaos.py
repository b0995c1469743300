"""Waves of requests, with faults injected while each is under way."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

from tests.support.server import eventually
from tests.support.traffic import expected_choices, seeded_bodies, stream_answer, was_replayed

WAVE = 10
CLIENTS = 6  # fewer than a wave, so that prompts are computed throughout
DISCONNECT_SHARE = 0.15


def kill(hosts, name):
    hosts.nodes[name].signal_all(signal.SIGKILL)
    hosts.start_again(name)


def kill_rank(hosts, name):
    [rank] = [p for p in hosts.nodes[name].descendants() if "baton.sandbox" not in p.cmdline()]
    rank.kill()
    assert hosts.nodes[name].process.wait(60) == 1
    hosts.start_again(name)


def terminate(hosts, name):
    hosts.nodes[name].process.terminate()
    assert hosts.nodes[name].process.wait(60) == 0
    hosts.start_again(name)


def freeze(hosts, name):
    hosts.nodes[name].signal_all(signal.SIGSTOP)
    began_s = time.monotonic()
    eventually(lambda: name not in hosts.routers[0].nodes())
    took_s = time.monotonic() - began_s
    hosts.nodes[name].signal_all(signal.SIGCONT)
    assert took_s < 10


def restart_redis(hosts, _):
    hosts.redis.stop()
    hosts.redis.start()


FAULTS = kill, kill_rank, terminate, freeze, restart_redis


def run(hosts, waves, seed):
    """Runs each wave, a list of (fault, node name). Returns how many requests were replayed."""
    draw, requests = random.Random(seed), seeded_bodies(WAVE * len(waves), seed)
    cases = list(zip(requests, expected_choices(hosts.routers[0], requests), strict=True))
    replays = 0
    for number, faults in enumerate(waves):
        replays += _run_wave(hosts, cases[number * WAVE :][:WAVE], faults, draw)
        hosts.wait_until_ready()
    for router in hosts.routers:
        router.wait_until_idle()
        for node in router.nodes().values():
            assert node["blocks"]["free"] + node["blocks"]["cached"] == node["blocks"]["total"]
        assert "Traceback" not in router.log
    return replays


def _run_wave(hosts, cases, faults, draw):
    chunks = Semaphore(0)

    def client(body, expected, router, leave_after):
        streamed = stream_answer(router, body, chunks.release, leave_after)
        assert streamed is None or streamed.choices == expected
        return streamed is not None and was_replayed(hosts.routers[0], streamed)

    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = []
        for case in cases:
            leave_after = draw.randrange(30) if draw.random() < DISCONNECT_SHARE else None
            outcomes.append(clients.submit(client, *case, draw.choice(hosts.routers), leave_after))
        for fault, victim in faults:
            for _ in range(draw.randrange(1, 25)):
                chunks.acquire(timeout=1)
            fault(hosts, victim)
    return sum(outcome.result() for outcome in outcomes)

"""Whatever a call does, it ends within its budget, and the next call finds a process."""

import os
import subprocess
import sys
from concurrent.futures import CancelledError
from pathlib import Path

import psutil
import pytest

from baton.core.errors import RequestError
from baton.sandbox.pool import SandboxPool
from baton.sandbox.process import ForkServer
from baton.sandbox.protocol import CallBudget
from tests.support.misbehaving import Misbehaving

ENDLESS = CallBudget(10_000, 300 << 20)


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        yield SandboxPool(ForkServer(Misbehaving, "Hello"), 1)


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    return path


def pid_of_next(pool):
    greeting, pid = pool.submit(ENDLESS, Misbehaving.greet, "you").future.result()
    assert greeting == "Hello you"
    return pid


@pytest.mark.parametrize(
    ("what", "cpu_s", "words"),
    [("spin", 0.05, "0.05 s of processor"), ("allocate", 60, "300 MiB"), ("crash", 60, "crashed")],
)
def test_a_call_that_overruns_is_refused_by_field_and_its_process_replaced(
    pool, what, cpu_s, words
):
    before = pid_of_next(pool)
    with pytest.raises(RequestError, match=words) as refusal:
        pool.submit(CallBudget(cpu_s, 300 << 20), Misbehaving.do, what).future.result()
    assert (refusal.value.status, refusal.value.param) == (400, "culprit")
    assert not psutil.pid_exists(before)
    assert pid_of_next(pool) == pid_of_next(pool) != os.getpid()


@pytest.mark.parametrize("what", ["return much", "refuse at length"])
def test_what_comes_back_is_bounded(pool, what):
    with pytest.raises(RequestError) as refusal:
        pool.submit(ENDLESS, Misbehaving.do, what).future.result()
    assert len(str(refusal.value)) <= 4000


def test_cancelling_kills_a_busy_process_and_drops_a_queued_call(pool, fifo):
    busy = pool.submit(ENDLESS, Misbehaving.write_pid_and_spin, str(fifo))
    queued = pool.submit(ENDLESS, Misbehaving.do, "spin")
    with fifo.open() as pipe:
        assert pipe.readline()
        queued.cancel()
        busy.cancel()
        assert pipe.read() == ""
    with pytest.raises(CancelledError):
        busy.future.result()
    assert pid_of_next(pool)


@pytest.mark.parametrize("with_server", [False, True])
def test_no_call_fails_for_a_process_that_was_killed_while_idle(pool, with_server):
    idle = psutil.Process(pid_of_next(pool))
    for process in [idle.parent()] * with_server + [idle]:
        process.kill()
    assert pid_of_next(pool) != idle.pid


@pytest.mark.usefixtures("pool")
def test_a_busy_process_dies_with_its_owner(fifo):
    command = [sys.executable, "-m", "tests.support.misbehaving", fifo]
    with subprocess.Popen(command) as owner, fifo.open() as pipe:
        assert pipe.readline()
        owner.kill()
        assert pipe.read() == ""

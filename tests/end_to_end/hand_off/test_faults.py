"""Real nodes, frozen or killed at each step of the hand-off."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from baton.telemetry.processes import identify_process, kill, wait_for_exit
from tests.support.hosts import with_faults
from tests.support.reference import random_prompts
from tests.support.server import Server, eventually, tokens

pytestmark = [pytest.mark.model, pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")]

STEPS = ["granted", "mid-transfer", "landed", "committed"]
[PROMPT] = random_prompts([200], seed=9)


class FaultyServer(Server):
    """A server whose ranks can be made to stop themselves at a chosen step of the hand-off."""

    def __init__(self, model, flags, folder, **variables):
        self._folder = folder
        variables = with_faults(folder, BACK_OFF_S="3600", **variables)  # no node is restarted
        super().__init__(model, f"--num-gpu-blocks-override 64 {flags}", **variables)

    def arm(self, step):
        (self._folder / step).touch()

    def stopped_rank(self):
        ranks = [psutil.Process(pid) for node in self.nodes().values() for pid in node["pids"][1:]]
        [rank] = eventually(lambda: [r for r in ranks if r.status() == psutil.STATUS_STOPPED])
        return rank

    def freeze_writer_and_disconnect(self, prompt):
        """Returns the prefill rank, frozen with layers yet to write for a request that is over."""
        self.arm("mid-transfer")
        connection = self.send("/v1/completions", {"prompt": prompt})
        rank = self.stopped_rank()
        connection.close()
        return rank

    def quarantined(self):
        return sum(node["blocks"]["quarantined"] for node in self.nodes().values())


TRANSPORTS = [
    pytest.param("shm", id="shm"),
    pytest.param("tcp", id="tcp"),
    pytest.param(
        "ipc --prefill 1 --decode 1 --device cuda --dtype float32 --max-num-seqs 4",
        id="ipc",
        marks=pytest.mark.gpu,
    ),
]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_writer_that_thaws_changes_no_answer(tiny_model, tiny_reference, tmp_path, transport):
    others = random_prompts([250] * 3)
    with FaultyServer(tiny_model, f"--cache-transfer-protocol {transport}", tmp_path) as server:
        rank = server.freeze_writer_and_disconnect(PROMPT)
        eventually(lambda: list(server.nodes()) == ["decode-0"])
        assert server.quarantined() == (0 if transport == "tcp" else 13)

        with ThreadPoolExecutor() as threads:
            answers = threads.submit(server.complete_all, others, max_tokens=500)
            eventually(lambda: server.nodes()["decode-0"]["computed_tokens"] > 750)
            rank.resume()
        for prompt, answer in zip(others, answers.result(), strict=True):
            tiny_reference.assert_greedy(prompt, tokens(answer))

        eventually(lambda: len(server.nodes()) == 2)
        server.wait_until_idle()
        [attempt] = server.attempts(server.complete(PROMPT))
        assert attempt["transport"] == transport.split()[0]


def test_quarantine_lasts_until_the_last_writing_rank_has_exited(
    tiny_model, tiny_reference, tmp_path
):
    flags = "--prefill-tensor-parallel-size 2 --cache-transfer-protocol shm"
    with FaultyServer(tiny_model, flags, tmp_path) as server, ThreadPoolExecutor() as threads:
        front, first, second = map(identify_process, server.nodes()["prefill-0"]["pids"])
        server.arm("rank 1 mid-transfer")
        answer = threads.submit(server.complete, PROMPT)
        stopped = server.stopped_rank()
        assert stopped.pid == second.pid
        kill(front)
        wait_for_exit(first)
        tiny_reference.assert_greedy(PROMPT, tokens(answer.result()))
        server.complete("By its end, the decode node has long heard of that exit.")
        assert server.quarantined() == 13
        stopped.resume()
        server.wait_until_idle()


@pytest.fixture(scope="module", params=["shm", "tcp"])
def large_cluster(request, tiny_model, tmp_path_factory):
    """A cluster with a node for each case below to kill, and one of each role to spare."""
    flags = f"--prefill 9 --decode 5 --cache-transfer-protocol {request.param}"
    flags += " --no-enable-prefix-caching"  # every hand-off is of the whole prompt
    with FaultyServer(tiny_model, flags, tmp_path_factory.mktemp("steps")) as server:
        server.transport = request.param
        yield server


def pools_mapped_by(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "baton-kv" in line}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("victim", ["prefill rank", "prefill front", "decode rank"])
def test_a_death_at_any_step_loses_no_request_or_block(large_cluster, tiny_reference, victim, step):
    server, (role, process) = large_cluster, victim.split()
    before = server.nodes()
    server.arm(step)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(server.complete, PROMPT)
        stopped = server.stopped_rank()
        name = _find_busy_node(server, before, role, stopped)
        psutil.Process(before[name]["pids"][process == "rank"]).kill()
        if process == "front" and step != "committed":
            # Its rank lives on and could still write, so this proves nothing to the decode node.
            answer.result()
            assert server.quarantined() == (13 if server.transport == "shm" else 0)
        with suppress(psutil.NoSuchProcess):
            stopped.resume()
    tiny_reference.assert_greedy(PROMPT, tokens(answer.result()))

    eventually(lambda: server.nodes().keys() == before.keys() - {name})
    server.wait_until_idle()
    ranks = [node["pids"][1] for node in server.nodes().values()]
    mapped = len(ranks) if server.transport == "shm" else 1  # and none of a dead node
    eventually(lambda: all(len(pools_mapped_by(pid)) == mapped for pid in ranks))


def _find_busy_node(server, before, role, stopped):
    """Returns the id of the node of that role which is working on the only request."""

    def has_it(node):
        worked = node["computed_tokens"] > before[node["id"]]["computed_tokens"]
        return node["role"] == role and (
            node["pids"][1] == stopped.pid or node["waiting"] or worked
        )

    [node] = eventually(lambda: list(filter(has_it, server.nodes().values())))
    return node["id"]


def test_a_node_over_its_quarantine_limit_starts_again_with_new_memory(
    tiny_model, tiny_reference, tmp_path
):
    with FaultyServer(tiny_model, "", tmp_path, QUARANTINE_S="2", FROZEN_S="3600") as server:
        first = server.nodes()["decode-0"]["incarnation"]
        rank = server.freeze_writer_and_disconnect(PROMPT * 3)
        eventually(lambda: server.nodes().get("decode-0", {}).get("incarnation", first) != first)
        # Until the router has dropped the frozen node, it may do so just after the node resumes.
        eventually(lambda: list(server.nodes()) == ["decode-0"])
        rank.resume()
        eventually(lambda: len(server.nodes()) == 2)
        answer = server.complete(PROMPT * 4)
        tiny_reference.assert_greedy(PROMPT * 4, tokens(answer))
        assert server.attempts(answer)[-1]["transport"] == "shm"
        server.wait_until_idle()


@pytest.mark.gpu
def test_over_ipc_a_frozen_writer_is_killed_and_the_pool_is_kept(
    tiny_model, tiny_reference, tmp_path
):
    flags = "--prefill 1 --decode 1 --device cuda --max-num-seqs 4"
    with FaultyServer(tiny_model, flags, tmp_path, QUARANTINE_S="2", FROZEN_S="3600") as server:
        first = server.nodes()["decode-0"]["incarnation"]
        rank = server.freeze_writer_and_disconnect(PROMPT * 3)
        try:
            assert psutil.wait_procs([rank], timeout=30)[1] == []
        finally:
            with suppress(psutil.NoSuchProcess):
                rank.resume()
        server.wait_until_idle()
        tiny_reference.assert_greedy(PROMPT * 4, tokens(server.complete(PROMPT * 4)))
        assert server.nodes()["decode-0"]["incarnation"] == first

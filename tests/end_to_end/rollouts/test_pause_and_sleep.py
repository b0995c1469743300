"""Pause, abort and sleep on a running cluster."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.client import ClusterError
from tests.support.reference import random_prompts
from tests.support.rollouts import PROMPT, Stream, assert_serves
from tests.support.server import eventually

pytestmark = pytest.mark.model


def test_a_pause_aborts_requests_wherever_they_are(server, cluster, tiny_reference):
    decoding = Stream(server).begin()
    prompts = dict(zip("abcdef", random_prompts([3000] * 6), strict=True))
    others = [Stream(server, p, max_tokens=13_000, request_id=name) for name, p in prompts.items()]
    eventually(lambda: all(server.call(f"/requests/cmpl-{name}")[0] == 200 for name in prompts))
    cluster.pause()
    assert [each.end().last["finish_reason"] for each in (decoding, *others)] == ["abort"] * 7
    tiny_reference.assert_greedy(PROMPT, decoding.tokens[:50])
    assert not all(stream.tokens for stream in others)  # the pool cannot hold all their prompts
    assert server.get("/requests/cmpl-f")["state"] == "aborted"


def test_requests_queue_through_a_repeated_pause(server, cluster):
    cluster.pause()
    waiting = Stream(server, max_tokens=3)
    eventually(lambda: server.get("/cluster")["queued"])
    cluster.pause()
    assert cluster.is_paused
    assert (server.call("/health")[0], server.call("/ready")[0]) == (503, 200)
    cluster.resume()
    assert waiting.end().last["finish_reason"] == "length"
    assert server.attempts(waiting.chunks[0])[0]["prefill_node"] == "prefill-0"


def test_every_kind_of_request_can_be_aborted_before_its_first_token(server, cluster):
    cluster.pause()
    embedding = server.send("/v1/embeddings", {"input": "a"})
    with ThreadPoolExecutor() as threads:
        batches = [
            threads.submit(cluster.generate, ["a"], n=2, stop="b", prompt_logprobs=1),
            threads.submit(cluster.chat, [[{"role": "user", "content": "a"}]]),
        ]
        eventually(lambda: server.get("/cluster")["queued"] == 3)
        cluster.abort()
    samples = [sample for batch in batches for sample in batch.result()]
    endings = [(s.finish_reason, s.token_ids, s.logprobs, s.weight_version) for s in samples]
    assert endings == [("abort", [], [], "old")] * 3
    assert embedding.getresponse().status == 503


def test_wait_lets_requests_finish_and_an_overlapping_call_is_refused(server, cluster):
    short = Stream(server, max_tokens=200).begin()
    long = Stream(server, n=16, request_id="long").begin()
    pausing = server.send("/v1/pause?mode=wait", b"")
    eventually(lambda: cluster.is_paused)
    assert server.call("/v1/sleep", {})[0] == 409
    assert short.end().last["finish_reason"] == "length"
    cluster.abort([long.chunks[0]["id"]])
    assert long.end().last["finish_reason"] == "abort"
    assert pausing.getresponse().status == 200


def test_an_abort_by_id_spares_the_others(server, cluster):
    aborted, spared = Stream(server).begin(), Stream(server, max_tokens=300).begin()
    assert server.call("/v1/abort_requests", {"request_id": "misspelt"})[0] == 400
    cluster.abort([])
    assert server.call(f"/v1/abort_requests?request_ids={aborted.chunks[0]['id']}", b"")[0] == 200
    assert aborted.end().last["finish_reason"] == "abort"
    assert spared.end().last["finish_reason"] == "length"


def test_sleep_unmaps_every_pool_and_waking_restores_the_hand_off(server, cluster, tiny_reference):
    def pools():
        ranks = (psutil.Process(node["pids"][1]) for node in server.nodes().values())
        return sum("baton-kv" in each.path for rank in ranks for each in rank.memory_maps(False))

    stream = Stream(server).begin()
    eventually(lambda: pools() == 4)  # each node's own, and its view of the other
    cluster.sleep()
    cluster.sleep()
    assert pools() == 0
    assert stream.end().last["finish_reason"] == "abort"
    assert {node["state"] for node in server.nodes().values()} == {"asleep"}
    assert [server.call(path)[0] for path in ("/health", "/ready", "/ping")] == [503, 200, 200]
    cluster.wake(["kv_cache"])
    with pytest.raises(ClusterError, match="asleep") as refusal:
        cluster.generate([PROMPT])
    assert refusal.value.status == 503
    cluster.wake(["weights"])
    assert_serves(cluster, tiny_reference, "old")
    assert server.attempts(server.complete(PROMPT))[0]["transport"] == "shm"


def test_nothing_is_served_after_level_2_until_weights_come(server, cluster, tiny_reference):
    server.get("/clear_load_weight")
    cluster.wake()
    assert {node["state"] for node in server.nodes().values()} == {"stale"}
    with pytest.raises(ClusterError, match="dropped its weights"):
        cluster.generate([PROMPT])
    server.get("/clear_load_weight")
    assert_serves(cluster, tiny_reference, server.get("/update_model_weight")["weight_version"])


@pytest.mark.parametrize(
    ("path", "body"),
    [("/controller/reset_scheduler", b""), ("/controller/scheduler", {"reset": 1})],
)
def test_fastdeploys_reset_aborts_all(server, path, body):
    stream = Stream(server).begin()
    assert server.call(path, body)[0] == 200
    assert stream.end().last["finish_reason"] == "abort"


def test_fifty_cycles_leave_memory_and_open_files_flat(
    server, cluster, tiny_model, tiny_reference, other_reference
):
    def cycle(number):
        cluster.sleep(level=1 + number // 2 % 2)
        cluster.wake(["weights"])
        reference = other_reference if number % 2 else tiny_reference
        weights = reference.model.named_parameters() if number % 2 else tiny_model
        cluster.update_weights(weights, str(number))
        cluster.wake(["kv_cache"])
        assert_serves(cluster, reference, str(number))

    def usage():
        cluster.sleep()
        processes = server.descendants()
        counts = [(p.num_fds(), p.num_threads(), p.memory_info().rss >> 20) for p in processes]
        return [sum(column) for column in zip(*counts, strict=True)]

    for number in range(8):
        cycle(number)
    files, threads, mib = before = usage()
    for number in range(50):
        cycle(number)
    print("open files, threads and MiB:", before, "and then", after := usage())
    # A leak of one a cycle would be fifty, and a pool that stayed mapped would be 12 MiB each time.
    assert after[0] <= files + 8
    assert after[1] <= threads + 8
    assert after[2] <= mib + 24

"""Weight updates on a running cluster, from a folder, a trainer's memory or a peer."""

import os
import shutil
import signal

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from baton.client import Cluster, ClusterError
from tests.support import checkpoints
from tests.support.reference import random_prompts
from tests.support.rollouts import GREEDY, PROMPT, Stream, assert_serves
from tests.support.server import eventually, tokens

pytestmark = pytest.mark.model


def test_after_an_update_under_load_answers_are_a_fresh_clusters(server, cluster, other_model):
    prompts = [PROMPT, *random_prompts([5, 32, 200], seed=1)]
    before = cluster.generate(prompts, max_tokens=16, **GREEDY)
    assert server.complete(PROMPT)["usage"]["prompt_tokens_details"]["cached_tokens"]
    load = [Stream(server, prompt).begin() for prompt in prompts]
    load += [Stream(server, prompt, max_tokens=99) for prompt in random_prompts([900] * 3, seed=2)]
    cluster.update_weights(other_model, version="old", mode="keep")  # the same name again
    after = cluster.generate(prompts, max_tokens=16, **GREEDY)
    cluster.abort()
    for stream in load:
        stream.end()

    small = {"max_num_seqs": 1, "max_queued_requests": 1}  # so the client has to wait out 429s
    with Cluster.launch(other_model, mixed=1, device="cpu", dtype="float32", **small) as fresh:
        wanted = fresh.generate(prompts, max_tokens=16, **GREEDY)
    for old, new, expected in zip(before, after, wanted, strict=True):
        assert old.token_ids != new.token_ids == expected.token_ids
        assert new.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_a_kept_request_says_where_its_weights_changed(
    server, cluster, other_model, tiny_reference, other_reference
):
    stream, plain = Stream(server).begin(), Stream(server, return_token_ids=False).begin()
    cluster.pause("keep")
    cluster.update_weights(other_model, "new")  # its mode, abort, finds no running request
    assert cluster.is_paused
    cluster.resume()
    for each in (stream, plain):
        each.until(lambda chunk: chunk["weight_version"] == "new")
    cluster.abort()
    old, new = stream.end().last["weight_versions"]
    assert (old, new["version"]) == ({"version": "old", "first_token": 0}, "new")
    assert len(plain.last["weight_versions"]) == 2
    change = new["first_token"]
    tiny_reference.assert_greedy(PROMPT, stream.tokens[:change])
    other_reference.assert_greedy(PROMPT + stream.tokens[:change], stream.tokens[change:])
    labels = [c["weight_version"] for c in stream.chunks for _ in c["choices"][0]["token_ids"]]
    assert labels == ["old"] * change + ["new"] * (len(labels) - change)


@pytest.mark.parametrize(
    ("via", "wrappers"), [("shm", "_orig_mod.module."), ("gloo", "module._orig_mod.")]
)
def test_weights_come_from_memory_in_small_buckets(cluster, other_reference, via, wrappers):
    named = ((wrappers + name, p) for name, p in other_reference.model.named_parameters())
    cluster.update_weights(named, "new", via=via, bucket_bytes=50_000)
    sample = assert_serves(cluster, other_reference, "new")
    scores = other_reference.logprobs(PROMPT, sample.token_ids).max(-1).values
    assert sample.logprobs == pytest.approx(scores.tolist(), abs=1e-3)


def test_dtensors_are_gathered(cluster, other_reference):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh, named = init_device_mesh("cpu", (1,)), other_reference.model.named_parameters()
        cluster.update_weights({n: distribute_tensor(p, mesh, [Shard(0)]) for n, p in named}, "new")
    finally:
        torch.distributed.destroy_process_group()
    assert_serves(cluster, other_reference, "new")


def test_a_bad_update_is_refused_and_disturbs_nothing(
    server, cluster, tiny_reference, other_reference, tmp_path
):
    good = other_reference.model.state_dict()
    wider = checkpoints.write_random(tmp_path, intermediate_size=128)
    norm, stream = good["model.norm.weight"], Stream(server, max_tokens=500).begin()
    for weights, message in [
        (tmp_path / "absent", "has no model.safetensors"),
        (wider, "has shape"),
        (good | {"model.norm.weight": norm[1:]}, r"model.norm.weight has shape \[63\]"),
        (good | {"model.norm.weight": norm.int()}, "has dtype int32"),
        (good | {"value_head.weight": norm}, "no place for value_head"),
        ({"model.norm.weight": norm}, "are missing"),
    ]:
        with pytest.raises(ClusterError, match=message) as refusal:
            cluster.update_weights(weights, "bad")
        assert refusal.value.status == 400
    assert stream.end().last["weight_versions"] == [{"version": "old", "first_token": 0}]
    assert stream.last["finish_reason"] == "length"
    assert_serves(cluster, tiny_reference, "old")


def test_a_trainer_that_fails_halfway_leaves_nodes_stale_until_it_tries_again(
    server, cluster, other_reference
):
    good = other_reference.model.state_dict()
    with pytest.raises(NotImplementedError):
        cluster.update_weights(
            good | {"lm_head.weight": good["lm_head.weight"].to("meta")}, bucket_bytes=50_000
        )
    assert {node["state"] for node in server.nodes().values()} == {"stale"}
    waiting = Stream(server, max_tokens=8)
    eventually(lambda: server.get("/cluster")["queued"])
    cluster.pause("keep")
    cluster.update_weights(good, "new")
    cluster.resume()
    other_reference.assert_greedy(PROMPT, waiting.end().tokens)


def test_a_restarted_node_copies_a_peers_weights_if_their_folder_has_changed(
    server, cluster, tiny_model, other_model, other_reference, tmp_path
):
    cluster.update_weights(shutil.copytree(other_model, tmp_path / "latest"), "new")
    shutil.copy(tiny_model / "model.safetensors", tmp_path / "latest")
    dead = server.nodes()["decode-0"]
    os.kill(dead["pids"][1], signal.SIGKILL)

    def is_back():
        node = server.nodes().get("decode-0", dead)
        return node["incarnation"] != dead["incarnation"] and node["state"] == "ready"

    eventually(is_back, timeout_s=240)
    answer = server.complete(PROMPT)
    assert answer["weight_version"] == "new"
    assert server.attempts(answer)[0]["prefill_node"] == "prefill-0"
    other_reference.assert_greedy(PROMPT, tokens(answer))


def test_chat_gives_samples_in_order(cluster, tiny_reference):
    conversations = [[{"role": "user", "content": "x" * length}] for length in range(1, 9)]
    samples = cluster.chat(conversations, n=2, max_tokens=3, **GREEDY)
    lengths = [len(sample.prompt_token_ids) for sample in samples]
    assert lengths == [lengths[0] + index // 2 for index in range(16)]
    tiny_reference.assert_greedy(samples[-1].prompt_token_ids, samples[-1].token_ids)
    assert len(samples[-1].logprobs) == 3


def test_samples_can_do_without_log_probabilities(cluster):
    options = {"max_tokens": 2, **GREEDY}
    samples = cluster.generate([PROMPT], logprobs=None, **options)
    samples += cluster.chat([[{"role": "user", "content": "a"}]], logprobs=False, **options)
    assert [(len(sample.token_ids), sample.logprobs) for sample in samples] == [(2, [])] * 2

"""One name, one model: real nodes whose weights differ only in rows that a sample would miss."""

import os
import shutil
import signal
import subprocess

import pytest
from safetensors.numpy import load_file, save_file

from baton.client import Cluster
from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.reference import Reference
from tests.support.rollouts import PROMPT, Stream
from tests.support.server import BATON, Server, environment, eventually, tokens

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def tuned_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("tuned") / "model")
    tensors = load_file(folder / "model.safetensors")
    embeddings = tensors["model.embed_tokens.weight"]
    embeddings[32:] = embeddings[32:][::-1].copy()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def served_by(server, reference):
    """Checks an answer against the reference, and returns the checkpoint that it names."""
    answer = server.complete(PROMPT, max_tokens=8)
    reference.assert_greedy(PROMPT, tokens(answer))
    return answer["system_fingerprint"]


def states(server):
    return {name: node["state"] for name, node in server.nodes().items()}


def test_a_router_serves_its_own_checkpoint_until_only_another_is_left(
    tiny_model, tiny_reference, tuned_model, tmp_path
):
    with RedisServer(tmp_path) as redis, MultiHostCluster(tuned_model, redis, tmp_path) as hosts:
        hosts.add_node("mixed-tuned")
        hosts.model = tiny_model
        hosts.add_node("mixed-own")
        router = hosts.add_router().wait()
        wanted = {"mixed-own": "ready", "mixed-tuned": "mismatched"}
        eventually(lambda: states(router) == wanted, timeout_s=240)
        eventually(lambda: router.call("/health")[0] == 200)  # it first waits for more nodes
        own, tuned = (router.nodes()[name]["checkpoint"] for name in wanted)
        assert {served_by(router, tiny_reference) for _ in range(4)} == {own} != {tuned}

        status = subprocess.check_output([*BATON, "status", "--url", router.url], env=environment())
        assert "mixed-tuned has another checkpoint: its weights are " in status.decode()
        assert 'baton_node_mismatch{difference="its weights are ' in router.get("/metrics")
        embedded = router.call("/v1/embeddings", {"input": "a"})[1]
        assert embedded["system_fingerprint"] == router.get("/cluster")["checkpoint"] == own

        stream = Stream(router, max_tokens=4000).begin()
        hosts.nodes["mixed-own"].signal_all(signal.SIGKILL)
        *chunks, last = stream.end().chunks
        assert f"began on the checkpoint {own}" in last["error"]["message"]
        assert {chunk["system_fingerprint"] for chunk in chunks} == {own}
        assert served_by(router, Reference(tuned_model)) == tuned
        assert "baton_checkpoint_fallbacks_total 1.0" in router.get("/metrics")

        Cluster(router.url).update_weights(tiny_model)
        assert served_by(router, tiny_reference) == own == router.get("/cluster")["checkpoint"]


def test_a_node_whose_folder_was_overwritten_waits_for_the_clusters_weights(
    tiny_model, tiny_reference, tuned_model, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with Server(folder, "--mixed 1", OMP_NUM_THREADS="1") as server:
        first = served_by(server, tiny_reference)
        shutil.copy(tuned_model / "model.safetensors", folder)
        os.kill(server.nodes()["mixed-0"]["pids"][0], signal.SIGKILL)
        eventually(lambda: states(server) == {"mixed-0": "stale"}, timeout_s=240)
        assert server.call("/health")[0] == 503

        shutil.copy(tiny_model / "model.safetensors", folder)
        assert served_by(server, tiny_reference) == first

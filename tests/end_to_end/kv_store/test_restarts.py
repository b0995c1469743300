"""Real clusters that share a KV store across restarts, and outlast its failures."""

import os
import shutil

import psutil
import pytest

from baton.client import Cluster
from tests.kv_store.test_format import SAMPLE
from tests.support import checkpoints
from tests.support.adapters import merged_reference, write_adapter
from tests.support.mooncake import Mooncake
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, eventually, tokens

pytestmark = [pytest.mark.model, pytest.mark.cluster_cache]

SAMPLE_PROMPT = list(range(1, 36))
CHAT, TUNED, SALTED, DAMAGED, OTHER = random_prompts([70] * 5)
FLAGS = "--enable-lora --max-num-batched-tokens 32 --num-gpu-blocks-override 64"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(SAMPLE / "model", tmp_path_factory.mktemp("sample") / "model")
    return checkpoints.write_tokenizer(folder)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), model, seed) for seed in (1, 2)]


def loaded(server, reference, prompt, **options):
    """Checks the answer against transformers, and returns the tokens that the store supplied."""
    answer = server.complete(prompt, max_tokens=4, logprobs=0, **options)
    scores = reference.logprobs(prompt, tokens(answer)).max(-1).values.tolist()
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-3)
    return server.get(f"/requests/{answer['id']}")["cache"]["tokens"]["store"]


def total(server, count):
    return sum(node["store"][count] for node in server.nodes().values())


def wait_for_writes(server):
    server.wait_until_idle()
    eventually(lambda: not total(server, "pending_blocks"))


def store_processes(server):
    return [each for each in server.descendants() if "baton.kv_store" in each.cmdline()]


def entries_in(store):
    return set(store.glob("*/*/??/*"))


@pytest.fixture(scope="module")
def yesterday(model, reference, adapters, tmp_path_factory):
    """A store that a prefill and a decode node have left: its folder, a chat, and some entries."""
    store = tmp_path_factory.mktemp("store")
    shutil.copytree(SAMPLE / "baton-kv-v1", store / "baton-kv-v1")
    with Server(model, f"{FLAGS} --kv-store {store} --lora-modules tuned={adapters[0]}") as server:
        assert loaded(server, reference, SAMPLE_PROMPT) == 32
        before = entries_in(store)
        server.complete(DAMAGED, max_tokens=1)
        wait_for_writes(server)
        of_one_prompt = entries_in(store) - before
        server.complete(TUNED, model="tuned", max_tokens=1)
        server.complete(SALTED, cache_salt="ours", max_tokens=1)
        chat = CHAT + tokens(server.complete(CHAT, max_tokens=30))  # and it stops at once
    return store, chat, of_one_prompt


@pytest.fixture(scope="module")
def server(model, yesterday, tmp_path_factory):
    """A node of another size, with the model in another folder. The tests run in order."""
    moved = shutil.copytree(model, tmp_path_factory.mktemp("moved") / "model")
    with Server(moved, f"{FLAGS} --mixed 1 -tp 2 --kv-store {yesterday[0]}") as server:
        yield server
        for process in (processes := store_processes(server)):
            process.suspend()
    assert server.process.returncode == 0
    eventually(lambda: all(map(has_exited, processes)))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_restarted_cluster_hits_on_yesterdays_prompt_and_answer(server, reference, yesterday):
    assert loaded(server, reference, [*yesterday[1], 1, 2, 3]) == 96


def test_only_the_same_salt_and_the_same_adapter_hit(server, model, reference, adapters):
    salts = [{}, {"cache_salt": "theirs"}, {"cache_salt": "ours"}]
    assert [loaded(server, reference, SALTED, **salt) for salt in salts] == [0, 0, 64]
    assert loaded(server, reference, TUNED) == 0
    for adapter, hit in ((adapters[1], 0), (adapters[0], 64)):
        Cluster(server.url).load_adapter("tuned", adapter)
        assert loaded(server, merged_reference(model, adapter), TUNED, model="tuned") == hit


def test_damaged_entries_are_computed_and_counted(server, reference, yesterday):
    for entry in yesterday[2]:
        os.truncate(entry, 1000)
    assert loaded(server, reference, DAMAGED) == 0
    assert total(server, "damaged_entries") >= 4
    assert "baton_node_store_damaged_entries_total" in server.get("/metrics")
    wait_for_writes(server)


def test_a_hung_store_stops_no_request_and_no_sleep(server, reference):
    cluster, processes = Cluster(server.url), store_processes(server)
    for process in processes:
        process.suspend()
    assert loaded(server, reference, OTHER) == 0
    cluster.sleep()
    cluster.wake()
    assert loaded(server, reference, DAMAGED) == 0
    assert server.call("/reset_prefix_cache", {})[0] == 503
    processes[0].resume()
    processes[1].kill()
    eventually(lambda: server.log.count("works again") == 2)
    assert loaded(server, reference, DAMAGED) == 64  # which was written again


def test_a_reset_or_a_vanished_folder_leaves_nothing_to_hit(server, reference, yesterday):
    store = yesterday[0]
    assert server.call("/reset_prefix_cache", {})[0] == 200
    assert not entries_in(store)
    shutil.rmtree(store)
    assert loaded(server, reference, CHAT) == 0
    wait_for_writes(server)
    assert len(entries_in(store)) == 2 * 4


def test_nothing_hits_after_a_weight_update(server, model, reference):
    cluster = Cluster(server.url)
    cluster.sleep()
    cluster.wake()
    assert loaded(server, reference, CHAT) == 64
    changed = Reference(model)
    changed.model.model.layers[0].self_attn.v_proj.weight.data *= -1
    cluster.update_weights(changed.model.named_parameters(), "0")
    assert loaded(server, changed, CHAT) == 0


def test_mooncake_outlives_a_pool_and_a_dead_master_fails_no_request(model, reference):
    with Mooncake() as mooncake, Server(model, f"--mixed 1 --kv-store {mooncake.url}") as server:
        mooncake.add_memory()
        server.complete_all([CHAT, OTHER], max_tokens=1)
        wait_for_writes(server)
        Cluster(server.url).sleep()
        Cluster(server.url).wake()
        assert loaded(server, reference, CHAT) == 64
        mooncake.master.kill()
        mooncake.master.wait()
        assert [loaded(server, reference, each) for each in (OTHER, TUNED)] == [0, 0]
        assert total(server, "errors")

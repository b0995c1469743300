"""LoRA with two routers and Redis, while routers and nodes die and join. The tests run in order."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from baton.client import Cluster, ClusterError
from baton.core.adapters import CHUNK_BYTES
from tests.support.adapters import merged_reference, write_adapter
from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.rollouts import PROMPT, Stream
from tests.support.scrapes import scrape
from tests.support.server import eventually, tokens

pytestmark = pytest.mark.weights

LORA = "--enable-lora --max-lora-rank 8"


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    """Three adapters, of which the last has rank 8. Each takes several chunks."""
    made = []
    for seed, rank in enumerate((4, 4, 8)):
        made.append(write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed, r=rank))
        weights = made[-1] / "adapter_model.safetensors"
        save_file(load_file(weights), weights, {"padding": "x" * 6 * CHUNK_BYTES})
    return made


@pytest.fixture(scope="module")
def merged(tiny_model, folders):
    return [merged_reference(tiny_model, folder) for folder in folders]


@pytest.fixture(scope="module")
def hosts(tiny_model, folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    module = shutil.copytree(folders[0], folder / "module")
    with RedisServer(folder) as redis, MultiHostCluster(tiny_model, redis, folder) as hosts:
        hosts.add_node("prefill-0", "--enable-lora --max-lora-rank 4")
        hosts.add_node("decode-0", LORA)
        hosts.add_node("decode-plain")
        for flags in (f"--lora-modules fixed={module}", ""):
            hosts.add_router(flags).wait()
        hosts.wait_until_ready()
        eventually(lambda: all(router.call("/ready")[0] == 200 for router in hosts.routers))
        shutil.rmtree(module)  # so that nothing can read it later
        yield hosts


def assert_answers_as(router, name, reference):
    answer = router.complete(PROMPT, model=name, max_tokens=8)
    reference.assert_greedy(PROMPT, tokens(answer))
    [attempt] = router.attempts(answer)
    return attempt["prefill_node"], attempt["decode_node"]


def models(router):
    return [model["id"] for model in router.get("/v1/models")["data"]]


def test_a_change_through_one_router_holds_at_once_on_the_other(hosts, folders, merged):
    first, second = hosts.routers
    assert assert_answers_as(second, "fixed", merged[0]) == ("prefill-0", "decode-0")
    for caller, other, index in ((first, second, 1), (second, first, 0), (first, second, 2)):
        Cluster(caller.url).load_adapter("policy", folders[index])
        prefill, decode = assert_answers_as(other, "policy", merged[index])
        # The prefill node's limit is below the last adapter's rank.
        assert (prefill, decode) == (None if index == 2 else "prefill-0", "decode-0")
    Cluster(second.url).unload_adapter("policy")
    assert models(first) == ["tiny", "fixed"]


def test_loads_through_both_routers_at_once_all_take_effect(hosts, folders):
    clients, names = [Cluster(router.url) for router in hosts.routers], "abcdef"
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda i: clients[i % 2].load_adapter(names[i], folders[i % 3]), range(6)))
        assert [models(router) for router in hosts.routers] == [["tiny", *names, "fixed"]] * 2
        list(pool.map(lambda i: clients[i % 2].unload_adapter(names[i]), range(6)))
    assert [models(router) for router in hosts.routers] == [["tiny", "fixed"]] * 2


def test_requests_finish_on_their_version_on_a_new_node_after_an_unload(hosts, folders, merged):
    first, second = hosts.routers
    operator, streams = Cluster(first.url), []
    for index in (1, 2):
        operator.load_adapter("policy", folders[index], version=f"v{index}")
        streams.append(Stream(second, model="policy", max_tokens=400).begin())
        eventually(lambda: scrape(second)("baton_lora_missing_versions") == 0)
    operator.pause("keep")  # so that they outlast the changes below
    streams.append(Stream(second, model="policy", max_tokens=20))
    eventually(lambda: second.get("/cluster")["queued"] == 3)
    operator.load_adapter("policy", folders[0], version="v0")
    operator.unload_adapter("policy")
    operator.resume()
    eventually(lambda: second.nodes()["decode-0"]["running"])
    hosts.nodes["decode-0"].signal_all(signal.SIGKILL)
    hosts.start_again("decode-0")
    for stream, index in zip(streams, (1, 2, 2), strict=True):
        merged[index].assert_greedy(PROMPT, stream.end().tokens)
        assert {chunk["adapter_version"] for chunk in stream.chunks} == {f"v{index}"}
    assert [len(stream.tokens) for stream in streams] == [400, 400, 20]
    assert any("lost" in (each["error"] or "") for each in second.attempts(streams[0].chunks[0]))
    eventually(lambda: second.nodes()["decode-0"]["lora"]["stored_versions"] == 1)


def test_an_outage_of_redis_refuses_changes_and_loses_nothing(hosts, folders, merged):
    operator = Cluster(hosts.routers[0].url)
    hosts.redis.stop()
    with pytest.raises(ClusterError, match="Redis is down"):
        operator.load_adapter("pushed", folders[1])
    assert_answers_as(hosts.routers[1], "fixed", merged[0])
    hosts.redis.start()
    operator.load_adapter("pushed", folders[1])
    assert models(hosts.routers[1]) == ["tiny", "fixed", "pushed"]


def test_an_adapter_outlives_every_process_that_had_it(hosts, folders, merged):
    for router in hosts.routers:
        assert "Traceback" not in router.log
        router.signal_all(signal.SIGKILL)
    hosts.routers.clear()
    # A module replaces what a module loaded, and not what an operator did.
    router = hosts.add_router(f"--lora-modules fixed={folders[2]} pushed={folders[0]}").wait()
    eventually(lambda: router.call("/v1/models/pushed")[0] == 200)
    eventually(lambda: scrape(router)("baton_lora_missing_versions") == 0)
    for node in hosts.nodes.values():
        node.signal_all(signal.SIGKILL)
    hosts.nodes.clear()
    hosts.add_node("mixed-0", LORA)
    hosts.wait_until_ready()
    assert assert_answers_as(router, "pushed", merged[1]) == (None, "mixed-0")
    assert_answers_as(router, "fixed", merged[2])

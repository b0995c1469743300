"""`ngram` is on unless it is turned off, and changes neither answers nor what nodes can share."""

import json
from urllib.request import urlopen

import pytest

from baton.client import Cluster
from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.server import Server, tokens

pytestmark = pytest.mark.model

PROMPT = [5, 6, 7, 8] * 10
OFF = '--speculative-config {"method":"none"}'


def drafted(metrics):
    """Returns the number of draft tokens that a page of metrics counts."""
    lines = [line for line in metrics.splitlines() if line.startswith("baton_node_draft_tokens_t")]
    assert lines
    return sum(float(line.split()[-1]) for line in lines)


@pytest.mark.parametrize(("prefill", "decode"), [(OFF, ""), ("", OFF)], ids=["decode", "prefill"])
def test_nodes_hand_off_if_only_one_has_drafts(
    tiny_model, tiny_reference, tmp_path, prefill, decode
):
    with RedisServer(tmp_path) as redis, MultiHostCluster(tiny_model, redis, tmp_path) as hosts:
        hosts.add_node("prefill-0", prefill)
        hosts.add_node("decode-0", decode)
        router = hosts.add_router("--disaggregate always").wait()
        hosts.wait_until_ready()
        answer = router.complete(PROMPT, max_tokens=100)
        tiny_reference.assert_greedy(PROMPT, tokens(answer))
        [attempt] = router.attempts(answer)
        assert (attempt["sent_tokens"], attempt["decode_computed_prompt_tokens"]) == (40, 0)
        router.wait_until_idle()
        assert (drafted(router.get("/metrics")) > 0) == (decode != OFF)


def test_the_python_client_turns_drafts_off(tiny_model):
    flags = {"device": "cpu", "mixed": 1, "speculative_config": {"method": "none"}}
    with Cluster.launch(tiny_model, **flags) as cluster:
        body = {"prompt": PROMPT, "max_tokens": 100, "temperature": 0, "ignore_eos": True}
        urlopen(f"{cluster.url}/v1/completions", json.dumps(body).encode()).read()
        assert drafted(urlopen(f"{cluster.url}/metrics").read().decode()) == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--max-num-batched-tokens 1",
        "--max-num-batched-tokens 2 --max-num-seqs 1 --block-size 1 --num-gpu-blocks-override 80",
    ],
)
def test_the_smallest_limits_still_serve(tiny_model, tiny_reference, flags):
    with Server(tiny_model, f"--mixed 1 {flags}") as server:
        tiny_reference.assert_greedy(PROMPT, tokens(server.complete(PROMPT, max_tokens=40)))

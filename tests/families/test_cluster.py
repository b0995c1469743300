"""A real cluster of each family: hand-offs between unequal ranks, a sleep and an update."""

import json

import pytest
import torch

from baton.client import Cluster
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens
from tests.support.variants import IN_CLUSTER, write_variant

pytestmark = [
    pytest.mark.model,
    pytest.mark.families,
    pytest.mark.parametrize("row", IN_CLUSTER, indirect=True),
]

FLAGS = "--max-num-batched-tokens 32 --max-model-len 256 --block-size 8 --served-model-name tiny"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def server(row):
    """Rows take turns in which role has two ranks, and in their transport."""
    role, transport = [("prefill", "shm"), ("decode", "tcp")][IN_CLUSTER.index(row.name) % 2]
    flags = f"{FLAGS} --cache-transfer-protocol {transport}"
    if "ranks" not in row.refused:
        flags += f" --{role}-tensor-parallel-size 2"
    with Server(row.folder, flags, OMP_NUM_THREADS="1") as server:
        yield server
        server.wait_until_idle()


def check(server, reference, prompt):
    """Returns the answer to a prompt that a prefill node computed, after comparing it."""
    answer = server.complete(prompt, max_tokens=16, logprobs=0)
    ids = tokens(answer)
    reference.assert_greedy(prompt, ids)
    scores = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"])
    torch.testing.assert_close(
        scores, reference.logprobs(prompt, ids)[range(16), ids], rtol=0, atol=2e-4
    )
    [attempt] = server.attempts(answer)
    assert attempt["transport"]
    assert attempt["decode_computed_prompt_tokens"] == 0
    return answer


def test_hand_offs_and_a_next_turn(row, server):
    *_, prompt = prompts = random_prompts([1, 16, 41, 100])
    *_, answer = (check(server, row.reference, each) for each in prompts)
    again = check(server, row.reference, prompt + tokens(answer) + prompt[:50])
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 112  # the answer's too


def test_an_image_is_refused(row, server):
    body = {"model": "tiny", "messages": [{"role": "user", "content": [IMAGE]}]}
    status, answer = server.call("/v1/chat/completions", body)
    assert status == 400
    assert "reads only text" in json.dumps(answer)


def test_a_sleep_and_an_update_from_a_trainer(row, server, tmp_path):
    cluster, [prompt] = Cluster(server.url), random_prompts([70], seed=1)
    cluster.sleep(level=2)
    cluster.wake(["weights"])
    trained = Reference(write_variant(tmp_path, row.name, seed=1))
    cluster.update_weights(trained.model.state_dict(), "new", via="shm")
    cluster.wake()
    check(server, trained, prompt)

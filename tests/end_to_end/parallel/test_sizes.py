"""Prefill and decode nodes of different sizes answer as two nodes of one rank do."""

import pytest

from tests.support.reference import random_prompts
from tests.support.server import Server, tokens

pytestmark = pytest.mark.model

# The tiny model has two KV heads, so four ranks both split the heads and hold each twice.
PAIRS = {"1 to 4": (1, 4, "tcp"), "4 to 1": (4, 1, "shm")}
FLAGS = "--max-num-batched-tokens 32 --num-gpu-blocks-override 24 --swap-space 0.01"
PROMPTS = random_prompts([1, 16, 17, 100], seed=7)


@pytest.fixture(scope="module", params=PAIRS.values(), ids=PAIRS)
def pair(request):
    return request.param


@pytest.fixture(scope="module")
def server(tiny_model, pair):
    sizes = "--prefill-tensor-parallel-size {} --decode-tensor-parallel-size {}".format(*pair)
    flags = f"{FLAGS} {sizes} --cache-transfer-protocol {pair[2]}"
    with Server(tiny_model, flags, OMP_NUM_THREADS="1") as server:
        yield server
        server.wait_until_idle()


def test_the_tokens_are_those_of_one_rank(server, pair, tiny_server, tiny_reference):
    for prompt, answer in zip(PROMPTS, server.complete_all(PROMPTS, max_tokens=8), strict=True):
        assert tokens(answer) == tokens(tiny_server.complete(prompt, max_tokens=8))
        tiny_reference.assert_greedy(prompt, tokens(answer))
        [attempt] = server.attempts(answer)
        assert (attempt["transport"], attempt["decode_computed_prompt_tokens"]) == (pair[2], 0)
    ranks = [len(server.nodes()[name]["pids"]) - 1 for name in ("prefill-0", "decode-0")]
    assert ranks == list(pair[:2])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "top_p": 0.9, "seed": 3, "n": 3, "presence_penalty": 1},
        {"guided_regex": "[a-f]{6}", "ignore_eos": False},
        {"echo": True},
    ],
    ids=["seeded choices", "grammar", "prompt scores"],
)
def test_choices_and_logprobs_are_those_of_one_rank(server, tiny_server, options):
    ours, theirs = (
        each.complete(PROMPTS[-1][:40], max_tokens=6, logprobs=1, **options)["choices"]
        for each in (server, tiny_server)
    )
    for choice, wanted in zip(ours, theirs, strict=True):
        assert choice["token_ids"] == wanted["token_ids"]
        scores = wanted["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-3)


def test_every_rank_gets_its_heads_back_from_host_memory(server, tiny_reference):
    first, *others = random_prompts([200] * 3, seed=8)
    for prompt in (first, *others):  # two of them overfill a pool
        server.complete(prompt, max_tokens=1)
    again = server.complete(first, max_tokens=4)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
    tiny_reference.assert_greedy(first, tokens(again))

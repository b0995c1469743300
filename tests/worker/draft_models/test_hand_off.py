"""A draft model on a prefill node of two ranks and a decode node of one, as real processes."""

import json

import pytest

from tests.support.reference import Reference, random_prompts
from tests.support.scrapes import scrape
from tests.support.server import Server, eventually, tokens

pytestmark = pytest.mark.model


def test_its_kv_is_handed_off_between_unlike_nodes_and_its_drafts_are_accepted(target, drafts):
    speculation = json.dumps({"method": "draft_model", "model": str(drafts["draft_model"])})
    flags = "--prefill 1 --decode 1 --prefill-tensor-parallel-size 2 --max-model-len 128"
    flags += " --max-num-batched-tokens 32 --num-gpu-blocks-override 32"
    [prompt] = random_prompts([70])
    with Server(target, [*flags.split(), "--speculative-config", speculation]) as server:
        answer = server.complete(prompt, max_tokens=40)
        Reference(target).assert_greedy(prompt, tokens(answer))
        [attempt] = server.attempts(answer)
        assert len(attempt["layers"]) == 4 + 2
        # Without the prompt's KV, hardly any draft is accepted.
        eventually(
            lambda: scrape(server)("baton_node_draft_tokens_total", outcome="accepted") > 20, 10
        )

"""A real prefill and decode node, whose checkpoint has NaN as one token's embedding."""

import json
import shutil

import pytest

from tests.support.damage import write_nan
from tests.support.scrapes import scrape
from tests.support.server import Server, eventually, tokens

pytestmark = pytest.mark.model

POISON = 200
PROMPT = list(range(1, 50))


def test_non_finite_logits_are_an_error_that_is_counted_and_not_cached(
    tiny_model, tiny_reference, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with Server(write_nan(folder, "model.embed_tokens.weight", POISON)) as server:
        for path, body in (
            ("/v1/completions", {"prompt": [*PROMPT, POISON]}),
            ("/v1/completions", {"prompt": [*PROMPT, POISON], "n": 2, "prompt_logprobs": 1}),
            ("/v1/embeddings", {"input": [*PROMPT, POISON]}),
        ):
            status, answer = server.call(path, body)
            assert status == 500
            assert "non-finite" in answer["error"]["message"]

        # The prefill node draws the poisoned token, so it is the decode node that computes it.
        forced = {"prompt": PROMPT[:5], "logit_bias": {POISON: 100}, "stream": True}
        _, stream = server.call("/v1/completions", forced)
        events = [
            json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")
        ]
        assert "non-finite" in events[-1]["error"]["message"]

        def counts():
            now, name = scrape(server), "baton_node_non_finite_sequences_total"
            return now(name, role="prefill"), now(name, role="decode")

        eventually(lambda: sum(counts()) >= 4)
        assert sum(counts()) == 4
        assert all(counts())
        server.wait_until_idle()
        assert not any(node["blocks"]["cached"] for node in server.nodes().values())
        tiny_reference.assert_greedy(PROMPT, tokens(server.complete(PROMPT, max_tokens=5)))

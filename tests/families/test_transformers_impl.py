"""The published GPT-2, which has no family, in a cluster that gets no flag for it."""

import pytest
from transformers import AutoTokenizer

from tests.support.reference import Reference
from tests.support.server import Server, tokens
from tests.support.variants import PUBLISHED

pytestmark = [pytest.mark.model, pytest.mark.families]

GPT_2 = PUBLISHED["gpt2-published"]


def test_gpt_2_gives_transformers_tokens_after_a_hand_off():
    text = "The runner passed the baton to her teammate, and"
    with Server(GPT_2, "--prefill 1 --decode 1 --num-gpu-blocks-override 64") as server:
        answer = server.complete(text, max_tokens=24)
        [attempt] = server.attempts(answer)
        assert "GPT2LMHeadModel runs through transformers" in server.log
    assert attempt["transport"]
    assert len(tokens(answer)) == 24
    Reference(GPT_2).assert_greedy(
        AutoTokenizer.from_pretrained(GPT_2).encode(text), tokens(answer)
    )

"""A real cluster of a thin model with the layers of Gemma-3-12B, on a prompt of 32k tokens."""

import pytest

from tests.support.checkpoints import GEMMA_3_12B, write_shape
from tests.support.server import Server

pytestmark = [pytest.mark.model, pytest.mark.families]

TOKENS, WINDOW, CHUNK, HEAD_DIM = 32_768, 1024, 1024, 16
THIN = {"hidden_size": 16, "intermediate_size": 16, "head_dim": HEAD_DIM, "vocab_size": 300}
THIN |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def test_it_runs_in_pools_of_what_its_layers_need_and_hands_off_no_more(tmp_path):
    token_bytes = 2 * HEAD_DIM * 4  # in one layer
    needed_bytes = (8 * TOKENS + 40 * WINDOW) * token_bytes
    # One more chunk of each window is for computing the prompt, on either node.
    blocks = int(1.01 * (needed_bytes + 40 * CHUNK * token_bytes)) // (8 * 16 * token_bytes)
    flags = f"--load-format dummy --prefill 1 --decode 1 --max-num-batched-tokens {CHUNK}"
    flags += f" --max-model-len {TOKENS + 8} --num-gpu-blocks-override {blocks}"
    with Server(write_shape(tmp_path, **GEMMA_3_12B | THIN), flags) as server:
        answer = server.complete([at * at % 251 for at in range(TOKENS)], max_tokens=8)
        [attempt] = server.attempts(answer)
        server.wait_until_idle()
    assert attempt["decode_computed_prompt_tokens"] == 0
    assert needed_bytes <= attempt["sent_bytes"] <= 1.01 * needed_bytes

"""A hand-off between two real nodes, over an RDMA device."""

import psutil
import pytest

from tests.support.checkpoints import write_shape
from tests.support.server import Server, eventually, tokens

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "vocab_size": 300}


@pytest.mark.rdma
@pytest.mark.timeout(1800)
def test_a_request_over_verbs_equals_one_computed_in_place(tmp_path):
    model = write_shape(tmp_path, num_hidden_layers=3, max_position_embeddings=256, **SMALL)
    flags = "--load-format dummy --cache-transfer-protocol rdma --num-gpu-blocks-override 16"
    with Server(model, flags, UCX_LOG_LEVEL="info") as server:
        handed_off = server.complete(list(range(70)), logprobs=0)
        [attempt] = server.attempts(handed_off)
        assert (attempt["transport"], attempt["decode_computed_prompt_tokens"]) == ("rdma", 0)
        assert "rma(rc_" in server.log or "rma(dc_" in server.log  # UCX's own word

        psutil.Process(server.nodes()["prefill-0"]["pids"][1]).kill()
        eventually(lambda: len(server.nodes()) == 1)
        in_place = server.complete(list(range(70)), logprobs=0)
    assert tokens(handed_off) == tokens(in_place)
    first, second = (a["choices"][0]["logprobs"]["token_logprobs"] for a in (handed_off, in_place))
    assert first == pytest.approx(second, abs=1e-5)

"""A prefill and a decode node of unequal sizes, whose weights are packed."""

from functools import partial

import pytest

from baton.client import Cluster, ClusterError
from tests.support.quantizers import (
    PROJECTIONS,
    write_awq,
    write_compressed_tensors,
    write_gptq_model,
    write_modelopt,
    write_mxfp4,
)
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens
from tests.support.variants import write_variant

pytestmark = [pytest.mark.model, pytest.mark.weights]

FLAGS = "--max-num-batched-tokens 32 --max-model-len 256 --block-size 8"
write_with_head = partial(write_gptq_model, modules=f"{PROJECTIONS}|lm_head", desc_act=True)


def check(server, reference, prompt):
    answer = server.complete(prompt, max_tokens=8, logprobs=0)
    reference.assert_greedy(prompt, tokens(answer))
    truth = reference.logprobs(prompt, tokens(answer))[range(8), tokens(answer)]
    ours = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert ours == pytest.approx(truth.tolist(), abs=2e-4)
    assert server.attempts(answer)[0]["prefill_node"]
    return answer


def write_mixed_schemes(source):
    def integers(bits):
        return {"weights": {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32}}

    schemes = {"Linear": integers(4), "re:.*o_proj$": integers(8), "re:.*down_proj$": "NVFP4A16"}
    return write_compressed_tensors(source, schemes)


@pytest.mark.parametrize(
    ("variant", "write", "flags"),
    [
        ("llama", write_with_head, "--prefill-tensor-parallel-size 2"),
        ("gpt-oss", write_mxfp4, "--decode-tensor-parallel-size 2"),
    ],
    ids=["gptq", "mxfp4"],
)
def test_hand_offs_cache_hits_sleep_and_updates(tmp_path, variant, write, flags):
    first, second = (
        write(write_variant(tmp_path / str(seed), variant, seed=seed, intermediate_size=96))
        for seed in (0, 1)
    )
    [prompt], before, after = random_prompts([70]), *map(Reference, (first[1], second[1]))

    def post(route, **body):
        status, answer = server.call(f"/v1/{route}", body)
        assert status == 200, answer

    with Server(first.folder, f"{FLAGS} {flags}", OMP_NUM_THREADS="1") as server:
        assert "weights run as weight-only" in server.log
        fingerprint = check(server, before, prompt)["system_fingerprint"]
        usage = check(server, before, prompt * 2)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 64

        with pytest.raises(ClusterError, match=r"is not packed.* update from their folder"):
            Cluster(server.url).update_weights(after.model.state_dict(), "new", via="shm")
        post("sleep", level=1)
        post("wakeup")
        check(server, before, prompt[::-1])

        post("sleep", level=2)
        post("update_weights", path=str(second.folder))
        post("wakeup")
        assert check(server, after, prompt)["system_fingerprint"] != fingerprint


@pytest.mark.parametrize("write", [write_awq, write_mixed_schemes, write_modelopt])
def test_the_other_formats_through_a_hand_off_and_a_cache_hit(tmp_path, write):
    folder, dequantized = write(write_variant(tmp_path / "model", "llama", intermediate_size=96))
    [prompt], reference = random_prompts([70]), Reference(dequantized)
    with Server(folder, f"{FLAGS} --decode-tensor-parallel-size 2", OMP_NUM_THREADS="1") as server:
        check(server, reference, prompt)
        usage = check(server, reference, prompt * 2)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 64

"""A prefill and a decode node of unequal sizes, whose weights are packed."""

from functools import partial

import pytest

from baton.client import Cluster, ClusterError
from tests.support.quantizers import PROJECTIONS, write_gptq_model, write_mxfp4
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens
from tests.support.variants import write_variant

pytestmark = [pytest.mark.model, pytest.mark.weights]

FLAGS = "--max-num-batched-tokens 32 --max-model-len 256 --block-size 8"
write_with_head = partial(write_gptq_model, modules=f"{PROJECTIONS}|lm_head", desc_act=True)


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

    def check(reference, prompt):
        answer = server.complete(prompt, max_tokens=8, logprobs=0)
        reference.assert_greedy(prompt, tokens(answer))
        truth = reference.logprobs(prompt, tokens(answer))[range(8), tokens(answer)]
        ours = answer["choices"][0]["logprobs"]["token_logprobs"]
        assert ours == pytest.approx(truth.tolist(), abs=2e-4)
        assert server.attempts(answer)[0]["prefill_node"]
        return answer

    def post(route, **body):
        status, answer = server.call(f"/v1/{route}", body)
        assert status == 200, answer

    with Server(first.folder, f"{FLAGS} {flags}", OMP_NUM_THREADS="1") as server:
        assert "weights run as weight-only" in server.log
        fingerprint = check(before, prompt)["system_fingerprint"]
        usage = check(before, prompt * 2)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 64

        with pytest.raises(ClusterError, match=r"is not packed.* update from their folder"):
            Cluster(server.url).update_weights(after.model.state_dict(), "new", via="shm")
        post("sleep", level=1)
        post("wakeup")
        check(before, prompt[::-1])

        post("sleep", level=2)
        post("update_weights", path=str(second.folder))
        post("wakeup")
        assert check(after, prompt)["system_fingerprint"] != fingerprint

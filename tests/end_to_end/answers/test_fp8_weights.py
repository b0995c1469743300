"""A prefill and a decode node whose weights are in FP8."""

import pytest
import torch

from tests.support.checkpoints import write_random
from tests.support.fp8_weights import with_quantized_activations, write_fp8_checkpoint
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens

pytestmark = pytest.mark.model


def test_they_survive_a_hand_off_a_sleep_and_updates(tmp_path, tiny_model):
    other = write_random(tmp_path / "other", seed=1)
    [prompt], stored = random_prompts([70]), write_fp8_checkpoint(other, "compressed-tensor")

    def post(route, **body):
        status, answer = server.call(f"/v1/{route}", body)
        assert status == 200, answer

    def assert_serves(meant):
        answer = server.complete(prompt, max_tokens=8, logprobs=0)
        truth = Reference(meant).logprobs(prompt, tokens(answer))[range(8), tokens(answer)]
        ours = answer["choices"][0]["logprobs"]["token_logprobs"]
        assert ours == pytest.approx(truth.tolist(), abs=2e-4)
        assert server.attempts(answer)[0]["prefill_node"]

    with Server(tiny_model, "--quantization fp8 --prefill-tensor-parallel-size 2") as server:
        post("sleep", level=1)
        post("wakeup")
        assert_serves(write_fp8_checkpoint(write_random(tmp_path / "same"), "at-load")[1])
        post("update_weights", path=str(stored[0]))
        assert_serves(stored[1])
        post("sleep", level=2)
        post("update_weights", path=str(other))
        post("wakeup")
        assert_serves(write_fp8_checkpoint(other, "at-load")[1])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["at-load", "blocks"])
def test_the_gpu_errs_no_more_than_transformers_with_rounded_inputs(tmp_path, form):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    folder, meant = write_fp8_checkpoint(write_random(tmp_path / "model", **sizes), form)
    exact = Reference(meant, device="cuda")
    rounded = with_quantized_activations(Reference(meant, torch.bfloat16, "cuda"))
    prompts = random_prompts([1, 17, 100, 700, 2500])
    flags = "--device cuda --dtype bfloat16 --gpu-memory-utilization 0.3 --max-num-seqs 16"
    with Server(folder, f"{flags} --prefill 1 --decode 1 --quantization fp8") as server:
        answers = server.complete_all(prompts, max_tokens=48, logprobs=0, temperature=1, seed=1)

    ours, theirs = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        chosen = range(48), tokens(answer)
        truth = exact.logprobs(prompt, tokens(answer))[chosen]
        ours.append(torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"]) - truth)
        theirs.append(rounded.logprobs(prompt, tokens(answer))[chosen] - truth)
    assert torch.cat(ours).abs().mean() < 1.5 * torch.cat(theirs).abs().mean()

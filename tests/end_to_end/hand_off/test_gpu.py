"""Prefill and decode as two processes on a GPU, over `ipc` and through HTTP."""

import os

import pytest
import torch

from tests.support import checkpoints
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens

pytestmark = pytest.mark.gpu

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
GPU = "--prefill 1 --decode 1 --device cuda --gpu-memory-utilization 0.3 --max-num-seqs 16"


def test_logprobs_are_as_close_to_float32_as_transformers_own_bfloat16(tmp_path):
    model = checkpoints.write_random(tmp_path, **SIZES)
    exact, rounded = (Reference(model, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    prompts = random_prompts([1, 15, 16, 17, 700, 2500, 5000])
    with Server(model, f"{GPU} --dtype bfloat16 --max-num-batched-tokens 4096") as server:
        options = {"max_tokens": 24, "logprobs": 0, "temperature": 1, "seed": 1}
        alone = [server.complete(prompt, **options) for prompt in prompts]
        together = server.complete_all(prompts, **options)
        attempts = [attempt for answer in alone for attempt in server.attempts(answer)]
        server.wait_until_idle()

    ours, theirs = [], []
    for prompt, answer in zip(prompts * 2, alone + together, strict=True):
        chosen = range(24), tokens(answer)
        truth = exact.logprobs(prompt, tokens(answer))[chosen]
        ours.append(torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"]) - truth)
        theirs.append(rounded.logprobs(prompt, tokens(answer))[chosen] - truth)
    ours, theirs = torch.cat(ours).abs(), torch.cat(theirs).abs()
    print(f"error: mean {ours.mean():.4f}, most {ours.max():.4f}")
    print(f"transformers' error: mean {theirs.mean():.4f}, most {theirs.max():.4f}")
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()

    assert [attempt["transport"] for attempt in attempts] == ["ipc"] * len(prompts)
    assert {attempt["decode_computed_prompt_tokens"] for attempt in attempts} == {0}


def test_float32_is_greedy_under_graphs_and_preemption(tmp_path):
    model = checkpoints.write_random(tmp_path, "qwen3", **SIZES)
    reference = Reference(model, device="cuda")
    prompts = random_prompts([1, 15, 16, 17, 33, 50, 130])
    flags = "--dtype float32 --max-num-batched-tokens 48 --num-gpu-blocks-override 40"
    with Server(model, f"{GPU} {flags}") as server:
        answers = server.complete_all(prompts, max_tokens=300)
        assert server.nodes()["decode-0"]["preemptions"] > 0
        server.wait_until_idle()
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.assert_greedy(prompt, tokens(answer))


def test_layers_leave_while_later_ones_compute(tmp_path):
    model = checkpoints.write_shape(tmp_path, num_hidden_layers=8, vocab_size=1024)
    with Server(model, f"{GPU} --load-format dummy --dtype auto --enforce-eager") as server:
        server.complete([7])  # the nodes may still be connecting
        [attempt] = server.attempts(server.complete([7] * 8000, max_tokens=2))
    assert attempt["layers"][0]["sent_ms"] < attempt["layers"][-1]["computed_ms"]


def test_one_gpu_and_no_topology_flag_is_one_mixed_node(tiny_model, tiny_reference):
    [prompt] = random_prompts([40])
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    flags = "--device cuda --gpu-memory-utilization 0.3 --max-num-seqs 4"
    with Server(tiny_model, flags, CUDA_VISIBLE_DEVICES=card) as server:
        assert list(server.nodes()) == ["mixed-0"]
        assert "starting one mixed node: there is one GPU" in server.log
        tiny_reference.assert_greedy(prompt, tokens(server.complete(prompt, max_tokens=16)))

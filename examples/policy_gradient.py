"""Teaches SmolLM2 to answer with digits, by REINFORCE with a baseline for each prompt.

Baton generates the rollouts and transformers takes the gradient. It needs no GPU:

    python examples/policy_gradient.py
"""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from baton.client import Cluster, Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["My lucky number is", "The best year was", "Her age is", "The price is"]
STEPS, SAMPLES, TOKENS = 8, 8, 6
LEARNING_RATE = 3e-5


def reward(sample: Sample) -> float:
    """Returns the share of the answer's characters that are digits."""
    return sum(map(str.isdigit, sample.text)) / max(len(sample.text), 1)


def log_likelihoods(policy: PreTrainedModel, samples: list[Sample]) -> Tensor:
    """Returns the log-likelihood of each answer, for samples of one prompt."""
    tokens = torch.tensor([sample.prompt_token_ids + sample.token_ids for sample in samples])
    logits = policy(tokens[:, :-1], logits_to_keep=TOKENS).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, -TOKENS:, None]).sum((1, 2))


def main() -> None:
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    with Cluster.launch(MODEL, mixed=1, dtype="float32", num_gpu_blocks_override=256) as cluster:
        for step in range(STEPS):
            samples = cluster.generate(
                PROMPTS, n=SAMPLES, max_tokens=TOKENS, ignore_eos=True, temperature=1, seed=step
            )
            cluster.sleep(level=2)  # frees the weights and the KV cache for the trainer

            rewards = torch.tensor([reward(sample) for sample in samples]).view(-1, SAMPLES)
            for index, group in enumerate(rewards):
                advantages = (group - group.mean()) / (group.std() + 1e-6)
                answers = samples[index * SAMPLES :][:SAMPLES]
                (-advantages * log_likelihoods(policy, answers)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

            cluster.wake(["weights"])
            cluster.update_weights(policy.named_parameters(), version=str(step + 1))
            cluster.wake(["kv_cache"])
            first = samples[0]
            print(f"version {first.weight_version}: reward {rewards.mean():.2f}  {first.text!r}")


if __name__ == "__main__":
    main()

"""Runs a checkpoint through transformers, whose results Baton's must equal."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TIE = 1e-3  # two float32 scores this close may swap places


def random_prompts(lengths, vocab_size=256, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for length in lengths]


class Reference:
    """A checkpoint in transformers, which scores given answers."""

    def __init__(self, model, dtype=torch.float32, device="cpu"):
        config = AutoConfig.from_pretrained(model)
        has_vision = hasattr(config, "vision_config")
        auto_class = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
        self.model = auto_class.from_pretrained(model, dtype=dtype).to(device)
        if getattr(config, "attn_logit_softcapping", None):  # torch's SDPA would leave it out
            self.model.set_attn_implementation("eager")
        self._known = {}

    @torch.inference_mode()
    def logprobs(self, prompt, answer):
        """[len(answer), vocabulary]: the distribution before each of the answer's tokens."""
        key = (tuple(prompt), tuple(answer))
        if key not in self._known:
            tokens = torch.tensor([[*prompt, *answer[:-1]]], device=self.model.device)
            logits = self.model(tokens, logits_to_keep=len(answer)).logits[0]
            self._known[key] = logits.float().log_softmax(-1).cpu()
        return self._known[key]

    def assert_greedy(self, prompt, answer):
        """Every token is transformers' best after those before it, or ties with the best."""
        logprobs = self.logprobs(prompt, answer)
        margins = logprobs.max(-1).values - logprobs[range(len(answer)), answer]
        assert margins.max() < TIE, f"{answer} is not {logprobs.argmax(-1).tolist()}"

    def assert_scores(self, prompt, tokens, before=()):
        """The tokens, which follow `before`, are greedy, with transformers' log-probabilities."""
        ids = [*before, *(token.id for token in tokens)]
        self.assert_greedy(prompt, ids)
        for token, truth in zip(tokens, self.logprobs(prompt, ids)[len(before) :], strict=True):
            ours = torch.tensor([token.logprobs.chosen, *token.logprobs.top_values])
            theirs = truth[[token.id, *token.logprobs.top_ids]]
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)

"""Tiny checkpoints with an MTP layer, and a reference for that layer in plain torch."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import TINY_DEEPSEEK, write_random
from tests.support.variants import ERNIE_EXPERTS, GLM_EXPERTS

OPTIONS = {
    "deepseek_v3": TINY_DEEPSEEK | {"first_k_dense_replace": 0},
    "ernie4_5_moe": ERNIE_EXPERTS | {"tie_word_embeddings": False},
    "glm4_moe": GLM_EXPERTS | {"head_dim": 32, "first_k_dense_replace": 0},
}
# Of the token's norm, the hidden state's, the projection, the block and the final norm.
NAMES = {
    "deepseek_v3": [
        f"model.layers.2{part}"
        for part in (".enorm", ".hnorm", ".eh_proj", "", ".shared_head.norm")
    ],
    "ernie4_5_moe": [
        *(f"model.mtp_{part}.0" for part in ("emb_norm", "hidden_norm", "linear_proj", "block")),
        "model.norm",
    ],
}
NAMES["glm4_moe"] = NAMES["deepseek_v3"]


def write_predicting(folder, family):
    """A model of two layers, whose drafts are often right, and only if their KV is.

    The second layer adds little, and the MTP layer is nearly a copy of the first.
    """
    write_random(folder, family, num_hidden_layers=2, num_nextn_predict_layers=1, **OPTIONS[family])
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    token_norm, hidden_norm, projection, block, final_norm = NAMES[family]
    embeddings = weights["model.embed_tokens.weight"]
    embeddings *= 0.2 / embeddings.square().mean(1, keepdim=True).sqrt()
    for name, weight in list(weights.items()):
        if name.startswith("model.layers.0."):
            weights[name.replace("model.layers.0", block)] = weight.clone()
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= 0.003

    scale, size = torch.rand(64) + 0.5, 64
    weights[f"{token_norm}.weight"] = scale
    weights[f"{hidden_norm}.weight"] = torch.rand(size) + 0.5
    halves = torch.diag(0.2 / scale), torch.randn(size, size) * 0.0005
    weights[f"{projection}.weight"] = torch.cat(halves, 1)
    weights[f"{final_norm}.weight"] = weights["model.norm.weight"] + torch.randn(size) * 0.02
    if family != "ernie4_5_moe":
        weights[f"{block}.embed_tokens.weight"] = embeddings.clone()
        weights[f"{block}.shared_head.head.weight"] = weights["lm_head.weight"].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class PredictorReference:
    """Computes the MTP layer, with transformers' own decoder layer as its block."""

    def __init__(self, folder, family):
        self._model = AutoModelForCausalLM.from_pretrained(folder)
        weights = load_file(folder / "model.safetensors")
        *parts, block, final_norm = NAMES[family]
        self._token_norm, self._hidden_norm, self._projection = (
            weights[f"{part}.weight"] for part in parts
        )
        alone = {n: w for n, w in weights.items() if "layers." not in n and "mtp_" not in n}
        for name, weight in weights.items():
            if name.startswith(block):
                alone[name.replace(block, "model.layers.0")] = weight
        alone["model.norm.weight"] = weights[f"{final_norm}.weight"].clone()
        write_random(folder / "block", family, num_hidden_layers=1, **OPTIONS[family])
        save_file(alone, folder / "block" / "model.safetensors", {"format": "pt"})
        self._block = AutoModelForCausalLM.from_pretrained(folder / "block").model

    @torch.inference_mode()
    def logits(self, known, drafts, resumed_at=0):
        """Returns each draft's logits. No hidden state precedes position `resumed_at`."""
        model, tokens = self._model, torch.tensor([*known, *drafts])
        before = model.model(tokens[None, : len(known)]).last_hidden_state[0].roll(1, 0)
        before[resumed_at] = 0
        for end in range(len(known), len(tokens)):
            embeddings = model.model.embed_tokens(tokens[:end])
            halves = self._norm(embeddings, self._token_norm), self._norm(before, self._hidden_norm)
            x = torch.cat(halves, 1) @ self._projection.T
            x[0] = 0
            guessed = self._block(inputs_embeds=x[None]).last_hidden_state[0, -1:]
            before = torch.cat([before, guessed])
        return model.lm_head(before[len(known) :])

    def _norm(self, x, weight):
        eps = self._model.config.rms_norm_eps
        return x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * weight

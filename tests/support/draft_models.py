"""Tiny draft models whose KV has another shape than the model's, and references for them."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.checkpoints import VOCAB, write_random
from tests.support.reference import Reference


def write_target(folder):
    """A model of four layers, of which all but the first add little."""
    write_random(folder, num_hidden_layers=4)
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    embeddings = weights["model.embed_tokens.weight"]
    embeddings *= 0.2 / embeddings.square().mean(1, keepdim=True).sqrt()
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")) and ".0." not in name:
            weight *= 0.01
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _with_four_kv_heads(target):
    """The target's weights, with each of its two KV heads twice. They compute the same."""
    weights = load_file(target / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            weights[name] = weight.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
    return weights


def write_draft_model(folder, target):
    """The target's first two layers. So its drafts are often right, and only if its KV is."""
    write_random(folder, num_hidden_layers=2, num_key_value_heads=4)
    weights = _with_four_kv_heads(target)
    kept = {name: w for name, w in weights.items() if ".2." not in name and ".3." not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


class DraftModelReference:
    """Runs a draft model in transformers."""

    def __init__(self, folder, target):
        self._reference = Reference(folder)

    def logits(self, known, drafts, resumed_at=0):
        """Returns each draft's logits, up to a constant."""
        return self._reference.logprobs(known, drafts)


def write_eagle3(folder, target, as_speculators=False):
    """A random EAGLE-3 model whose head has 240 of the tokens.

    In the speculators format it is narrower than the target, and has embeddings and layer ids.
    """
    size, layer = (48, "layers.0") if as_speculators else (64, "midlayer")
    config = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": size, "head_dim": 16}
    config |= {"intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 4}
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 240}
    shapes = {
        "fc": (size, 3 * 64),
        "norm": (size,),
        "lm_head": (240, size),
        **{f"{layer}.{n}norm": (size,) for n in ("hidden_", "input_layer", "post_attention_layer")},
        **{f"{layer}.self_attn.{n}_proj": (64, 2 * size) for n in "qkv"},
        f"{layer}.self_attn.o_proj": (size, 64),
        **{f"{layer}.mlp.{n}_proj": (80, size) for n in ("gate", "up")},
        f"{layer}.mlp.down_proj": (size, 80),
    }
    if as_speculators:
        shapes["embed_tokens"] = VOCAB, size
        own |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        own |= {"target_hidden_size": 64, "eagle_aux_hidden_state_layer_ids": [0, 3, 7]}
        config = {"transformer_layer_config": config}
    torch.manual_seed(1)
    weights = {
        f"{name}.weight": torch.randn(shape) * 1.5 * shape[-1] ** -0.5 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    kept = torch.randperm(VOCAB)[:240].sort().values
    weights |= {"d2t": kept - torch.arange(240), "t2d": torch.isin(torch.arange(VOCAB), kept)}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | own))
    return folder


class Eagle3Reference:
    """Computes EAGLE-3 in plain torch, from transformers' hidden states of the target."""

    def __init__(self, folder, target):
        self._model = AutoModelForCausalLM.from_pretrained(target).model
        config, layers = json.loads((folder / "config.json").read_text()), len(self._model.layers)
        default = sorted([2, layers // 2, layers - 3])
        self._layers = config.get("eagle_aux_hidden_state_layer_ids", default)
        self._norm_before_residual = "speculators_model_type" in config
        stored = load_file(folder / "model.safetensors")
        self._w = {"embed_tokens": self._model.embed_tokens.weight}
        self._w |= {name.removesuffix(".weight").split(".")[-1]: w for name, w in stored.items()}

    @torch.inference_mode()
    def logits(self, known, drafts, resumed_at=0):
        """Returns each draft's logits. No hidden state precedes position `resumed_at`."""
        w, tokens = self._w, torch.tensor([*known, *drafts])
        states = self._model(tokens[None, : len(known)], output_hidden_states=True).hidden_states
        before = (torch.cat([states[n][0] for n in self._layers], 1) @ w["fc"].T).roll(1, 0)
        before[resumed_at] = 0
        for end in range(len(known), len(tokens)):
            before = torch.cat([before, self._layer(w["embed_tokens"][tokens[:end]], before)[-1:]])
        logits = torch.full((len(drafts), VOCAB), -torch.inf)
        logits[:, w["t2d"]] = self._norm(before[len(known) :], "norm") @ w["lm_head"].T
        return logits

    def _layer(self, embeddings, hidden):
        w, normed = self._w, self._norm(hidden, "hidden_norm")
        x = torch.cat([self._norm(embeddings, "input_layernorm"), normed], 1)
        x[0] = 0
        q, k, v = ((x @ w[f"{n}_proj"].T).view(1, -1, 4, 16).transpose(1, 2) for n in "qkv")
        q, k = apply_rotary_pos_emb(q, k, *self._model.rotary_emb(x, torch.arange(len(x))[None]))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        residual = normed if self._norm_before_residual else hidden
        hidden = residual + heads[0].transpose(0, 1).flatten(1) @ w["o_proj"].T
        x = self._norm(hidden, "post_attention_layernorm")
        gated = functional.silu(x @ w["gate_proj"].T) * (x @ w["up_proj"].T)
        return hidden + gated @ w["down_proj"].T

    def _norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self._w[name], 1e-6)


# By method: the function that writes its draft model, and its reference.
METHODS = {
    "draft_model": (write_draft_model, DraftModelReference),
    "eagle3": (write_eagle3, Eagle3Reference),
}

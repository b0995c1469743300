"""Tiny draft models whose KV has another shape than the model's, and references for them."""

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_random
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


# By method: the function that writes its draft model, and its reference.
METHODS = {"draft_model": (write_draft_model, DraftModelReference)}

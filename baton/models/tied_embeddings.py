"""What `tie_word_embeddings` means, as in transformers.

Weights that give only the embeddings or only the head give both. Weights that give both are used
as they are, even if the two differ. A model keeps one matrix for the two until they do.
"""

from collections.abc import Collection

from baton.layers.weight_loader import WeightLoader
from baton.models.base import CausalLM

LM_HEAD_NAME = "lm_head.weight"


def embeddings_name(model: CausalLM) -> str:
    path = next(path for path, module in model.named_modules() if module is model.embeddings)
    return f"{path}.weight"


def merge(model: CausalLM, targets: dict[str, WeightLoader]) -> None:
    """Makes the embeddings' target fill a tied model's own head too, if it has one."""
    if model.ties_head and (head := targets.pop(LM_HEAD_NAME, None)):
        name = embeddings_name(model)
        targets[name] = WeightLoader(head.shape, targets[name].parts + head.parts)


def suit(
    model: CausalLM, targets: dict[str, WeightLoader], given: Collection[str]
) -> dict[str, WeightLoader]:
    """Returns merged `targets` as they have to be for weights with the `given` names."""
    if not model.ties_head or LM_HEAD_NAME not in given:
        return targets
    suited, name = dict(targets), embeddings_name(model)
    shape, parts = suited[LM_HEAD_NAME] = suited.pop(name)
    if name in given:
        suited[name], suited[LM_HEAD_NAME] = (
            WeightLoader(shape, parts[:1]),
            WeightLoader(shape, parts[-1:]),
        )
    return suited

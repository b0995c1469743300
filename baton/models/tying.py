"""What `tie_word_embeddings` means, as in transformers.

Weights that give only the embeddings or only the head give both. Weights that give both are used
as they are, even if the two differ. A model keeps one matrix for the two until they do.
"""

from collections.abc import Collection

from baton.models.base import CausalModel
from baton.models.targets import Target

HEAD = "lm_head.weight"


def embeddings_name(model: CausalModel) -> str:
    path = next(path for path, module in model.named_modules() if module is model.embeddings)
    return f"{path}.weight"


def merge(model: CausalModel, targets: dict[str, Target]) -> None:
    """Makes the embeddings' target fill a tied model's own head too, if it has one."""
    if model.ties_head and (head := targets.pop(HEAD, None)):
        name = embeddings_name(model)
        targets[name] = Target(head.shape, targets[name].parts + head.parts)


def suit(
    model: CausalModel, targets: dict[str, Target], given: Collection[str]
) -> dict[str, Target]:
    """Returns merged `targets` as they have to be for weights with the `given` names."""
    if not model.ties_head or HEAD not in given:
        return targets
    suited, name = dict(targets), embeddings_name(model)
    shape, parts = suited[HEAD] = suited.pop(name)
    if name in given:
        suited[name], suited[HEAD] = Target(shape, parts[:1]), Target(shape, parts[-1:])
    return suited

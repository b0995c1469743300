"""Lets transformers build a model without the vision tower that it would take from `timm`.

No text passes through a tower, so serving the model does not need that package.
"""

from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES


class _EmptyTowerConfig(PreTrainedConfig):
    model_type = "baton_empty_tower"


class _EmptyTower(PreTrainedModel):
    config_class = _EmptyTowerConfig


AutoModel.register(_EmptyTowerConfig, _EmptyTower)


def leave_out_timm_towers(config: PreTrainedConfig) -> None:
    """Changes the config so that each such tower is built as a module with no weights."""
    for name in config.sub_configs:
        tower = getattr(config, name, None)
        if tower and MODEL_MAPPING_NAMES.get(tower.model_type) == "TimmWrapperModel":
            empty = _EmptyTowerConfig()
            vars(empty).update(vars(tower))  # the wrapper's own modules read its sizes
            vars(config)[name] = empty  # `setattr` would accept only the tower's own class

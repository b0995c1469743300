"""Maps the names in a checkpoint to those of the model, by transformers' own conversion rules."""

import re
from collections.abc import Collection

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from baton.models.mtp import MTP_LAYER_KEYS
from baton.models.transformers_impl.adapters import ExpertsAdapter
from baton.models.transformers_impl.refusal import UnsupportedModelError

# The operations that stack the experts' matrices. Baton loads each matrix in its place instead.
_STACKING = {
    ("MergeModulelist", "Concatenate"): ("gate_proj", "up_proj"),
    ("MergeModulelist",): ("down_proj",),
}
_EXPERT_INDEX = re.compile(r"\.(\d+)\.\w+\.weight$")
_OLD_BUFFERS = r"\.(position_ids|masked_bias)$"  # earlier versions of transformers stored them


class WeightNames:
    """Knows every name under which transformers would load a weight of the model."""

    def __init__(self, model: PreTrainedModel) -> None:
        """Takes the model as transformers built it."""
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._names = dict.fromkeys([*model.state_dict(), *dict(model.named_buffers())], True)
        self._computed = self._names.keys() - model.state_dict().keys()
        self._ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), _OLD_BUFFERS]
        self._ignored += _mtp_layers(model.config.get_text_config())

    def check_conversions(self, model: PreTrainedModel, unused: Collection[str]) -> None:
        """Raises if a checkpoint stores a weight in a form that Baton cannot load in place."""
        for converter in self._converters:
            reverse = converter.reverse_transform()
            for name in self._names:
                if name.startswith(tuple(unused)) or not reverse.rename_source_key(name)[1]:
                    continue
                owner = dict(model.named_modules()).get(name.rpartition(".")[0])
                if not (_projections(converter) and isinstance(owner, ExpertsAdapter)):
                    raise UnsupportedModelError(
                        f"transformers rearranges {name} as it loads it, which Baton does not"
                    )
                break

    def own_name(self, stored: str, unused: tuple[str, ...]) -> str | None:
        """Returns the model's name for a stored tensor, or None if the model needs no such tensor.

        `unused` has the prefixes of the modules that were dropped.
        """
        name, pattern = rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self._names
        )
        if name.startswith(unused):
            return None
        if name not in self._names:
            name, pattern = rename_source_key(stored, [], [], self._prefix, self._names)
        if name in self._computed or name.startswith(unused):
            return None
        if name not in self._names:
            return None if any(re.search(each, name) for each in self._ignored) else stored
        if pattern and (expert := _EXPERT_INDEX.search(stored)):
            converter = next(each for each in self._converters if pattern in each.source_patterns)
            if projections := _projections(converter):
                projection = projections[converter.source_patterns.index(pattern)]
                return f"{name.rpartition('.')[0]}.{expert[1]}.{projection}.weight"
        return name


def _mtp_layers(config: PreTrainedConfig) -> list[str]:
    """Returns patterns for the MTP layers, which a checkpoint numbers on from its last layer."""
    count = max(getattr(config, str(key), None) or 0 for key in MTP_LAYER_KEYS.choices)
    return [rf"\blayers\.{config.num_hidden_layers + depth}\." for depth in range(count)]


def _projections(converter: WeightConverter) -> tuple[str, ...]:
    """Returns the projections of an expert that the converter stacks, if that is what it does."""
    projections = _STACKING.get(tuple(type(each).__name__ for each in converter.operations), ())
    return projections if len(projections) == len(converter.source_patterns) else ()

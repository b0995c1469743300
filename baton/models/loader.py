"""Builds the family that a config names, and fills it with weights."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.weights import weight_file_names
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat
from baton.core.weight_updates import TensorSpec
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.kernels.fp8_types import E4M3
from baton.layers.linear import Float32
from baton.layers.moe import Experts
from baton.layers.quantization import fp8_scales
from baton.layers.weight_loader import ShardedModule, WeightLoader
from baton.models import tied_embeddings
from baton.models.base import CausalLM
from baton.models.deepseek_v3 import DeepseekV3
from baton.models.ernie import Ernie, ErnieMoe
from baton.models.idefics3 import Idefics3
from baton.models.llama import Llama
from baton.models.mistral import Mistral
from baton.models.quantization import quantize
from baton.models.qwen2 import Qwen2
from baton.models.qwen3 import Qwen3
from baton.models.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, Callable[[ModelConfig, int, torch.device], CausalLM]] = {
    "DeepseekV3ForCausalLM": DeepseekV3,
    "Ernie4_5ForCausalLM": Ernie,
    "Ernie4_5_ForCausalLM": Ernie,
    "Ernie4_5_MoeForCausalLM": ErnieMoe,
    "Idefics3ForConditionalGeneration": Idefics3,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
}

_REDUNDANT = "rotary_emb.inv_freq"  # some checkpoints store RoPE's frequencies
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by safetensors' names
_E4M3 = "F8_E4M3"


def build_on_meta(
    config: ModelConfig,
    max_len: int,
    device: torch.device,
    group: TensorParallelGroup | None = None,
    with_mtp: bool = False,
) -> CausalLM:
    """The model with weights that have a shape and no memory."""
    if config.architecture not in FAMILIES:
        raise BatonError(
            f"the architecture {config.architecture} is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    with torch.device("meta"):
        model = FAMILIES[config.architecture](config, max_len, device)
        if with_mtp:
            model.add_predictor()
        model.group = group or TensorParallelGroup()
        if model.group.shard.size > 1:
            model.divide(model.group)
            # Untying later would make one rank capture its graphs again without the others.
            model.untie_head()
        if config.quant_scheme:
            quantize(model, config.quant_scheme)
    return model


def weight_size_bytes(outlined: nn.Module, dtype: torch.dtype) -> int:
    """What its weights take, once the model is loaded in `dtype`."""
    return sum(weight.numel() * kept.itemsize for _, weight, kept in _dtypes(outlined, dtype))


def _dtypes(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor, torch.dtype]]:
    for path, module in model.named_modules():
        plain = torch.float32 if isinstance(module, Float32) else dtype
        for name, weight in module.named_parameters(path, recurse=False):
            yield name, weight, E4M3 if weight.dtype is E4M3 else plain


def load_model(
    config: ModelConfig,
    load_format: LoadFormat,
    max_len: int,
    dtype: torch.dtype,
    device: torch.device,
    group: TensorParallelGroup | None = None,
    with_mtp: bool = False,
) -> CausalLM:
    model = build_on_meta(config, max_len, device, group, with_mtp)
    if (
        with_mtp
        and load_format is LoadFormat.AUTO
        and _lacks_predictor(model, read_tensor_specs(config.folder))
    ):
        raise BatonError(
            f"--speculative-config: mtp needs a prediction layer, and {config.folder} has no "
            f"weights named model.{model.optional_prefixes[0]}*; ngram needs none"
        )
    empty = {
        name: torch.empty(weight.shape, dtype=kept, device=device)
        for name, weight, kept in _dtypes(model, dtype)
    }
    model.load_state_dict(empty, assign=True)
    if load_format is LoadFormat.DUMMY:
        _make_up(weight_loaders(model), device)
    else:
        load_weights(model, config.folder)
    return model


def weight_loaders(model: CausalLM, stacks_experts: bool = False) -> dict[str, WeightLoader]:
    """Where each of a checkpoint's tensors goes, by its name without the leading `model.`."""
    targets: dict[str, WeightLoader] = {}
    for path, module in model.named_modules():
        for kind, weight in module.named_parameters(recurse=False):
            if isinstance(module, Experts) and stacks_experts:
                targets[f"{path}.{kind}"] = module.stacked_target(kind)
            elif isinstance(module, ShardedModule):
                targets.update(module.targets(path, kind))
            else:
                targets[f"{path}.{kind}"] = WeightLoader.of(weight)
    tied_embeddings.merge(model, targets)
    return targets


def strip_model_prefix(name: str) -> str:
    return name.removeprefix("model.")


class WeightMatcher:
    """Views of a model's weights. They cannot be made while it sleeps, but outlive a sleep."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._apart, self._stacked = (
            weight_loaders(model),
            weight_loaders(model, stacks_experts=True),
        )

    def match(
        self, tensors: Collection[TensorSpec], are_files: bool = False
    ) -> dict[str, WeightLoader]:
        """Their targets. It raises unless they would fill every weight, and hold nothing else."""
        # In memory transformers stacks a layer's experts, as we do.
        is_stacked = any(each.name.endswith("experts.down_proj") for each in tensors)
        targets = _wanted(self._model, self._stacked if is_stacked else self._apart, tensors)
        missing = dict(targets)
        scaled = {fp8_scales.scaled_by(each.name): each.shape for each in tensors}
        for tensor in tensors:
            if (target := missing.pop(strip_model_prefix(tensor.name), None)) is None:
                if not _is_spare(self._model, tensor.name):
                    raise BatonError(f"the model has no place for {tensor.name}")
            elif tensor.shape != target.shape:
                raise BatonError(
                    f"{tensor.name} has shape {list(tensor.shape)}, not {list(target.shape)}"
                )
            elif tensor.dtype == _E4M3 and are_files:
                _check_scales(tensor.name, scaled.get(tensor.name), target)
            elif tensor.dtype not in _DTYPES.values():
                known = ", ".join(_DTYPES.values())
                raise BatonError(f"{tensor.name} has dtype {tensor.dtype}, not one of {known}")
            elif tensor.name in scaled:
                raise BatonError(f"{tensor.name} has scales, but is in {tensor.dtype}")
        if missing:
            raise BatonError(f"{len(missing)} weights are missing, such as {next(iter(missing))}")
        return targets


def read_tensor_specs(folder: Path) -> list[TensorSpec]:
    """From the files' headers alone."""
    tensors = []

    def note(path: Path, name: str, stored: Any) -> None:
        dtype = _DTYPES.get(stored.get_dtype(), stored.get_dtype())
        tensors.append(TensorSpec(name, tuple(stored.get_shape()), dtype))

    _visit(folder, note)
    return tensors


def load_weights(model: CausalLM, folder: Path) -> None:
    """Fills the model from a checkpoint's files. A tied head that differs is untied."""
    if not model.lm_head and _stores_another_head(model, folder):
        model.untie_head()
    tensors = read_tensor_specs(folder) if model.mtp_layer or model.ties_head else ()
    missing = dict(_wanted(model, weight_loaders(model), tensors))
    scaled: dict[str, Tensor] = {}

    def keep_scales(path: Path, name: str, stored: Any) -> None:
        if weight := fp8_scales.scaled_by(name):
            scaled[weight] = stored[...].clone()

    def take(path: Path, name: str, stored: Any) -> None:
        if (target := missing.pop(strip_model_prefix(name), None)) is not None:
            _copy(name, stored, scaled, target)
        elif not _is_spare(model, name):
            raise BatonError(f"{path} holds {name}, which config.json has no place for")

    _visit(folder, keep_scales)  # they may be in another file than their weight
    _visit(folder, take)
    if missing:
        raise BatonError(f"{folder} lacks {len(missing)} weights, such as {next(iter(missing))}")


def _visit(folder: Path, visitor: Callable[[Path, str, Any], None]) -> None:
    for path in (folder / name for name in weight_file_names(folder)):
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    visitor(path, name, file.get_slice(name))
        except (OSError, SafetensorError) as error:
            raise BatonError(f"cannot read {path}: {error}") from error


def _stores_another_head(model: CausalLM, folder: Path) -> bool:
    """Whether the files hold both the embeddings and a head, and the two may differ."""
    names, pair = (
        (tied_embeddings.embeddings_name(model), tied_embeddings.LM_HEAD_NAME),
        list[Tensor](),
    )

    def keep(path: Path, name: str, stored: Any) -> None:
        if strip_model_prefix(name) in names:
            pair.append(stored[...])  # a view of the mapped file

    _visit(folder, keep)
    if len(pair) < 2:
        return False
    is_plain = pair[0].dtype is pair[1].dtype is not E4M3  # equal bytes may have other scales
    return not (is_plain and torch.equal(pair[0], pair[1]))


def _lacks_predictor(model: CausalLM, tensors: Collection[TensorSpec]) -> bool:
    return not any(
        strip_model_prefix(each.name).startswith(model.optional_prefixes) for each in tensors
    )


def _wanted(
    model: CausalLM, targets: dict[str, WeightLoader], tensors: Collection[TensorSpec]
) -> dict[str, WeightLoader]:
    """Few trainers have the prediction layer. An update with none of it leaves it as it is."""
    targets = tied_embeddings.suit(
        model, targets, {strip_model_prefix(each.name) for each in tensors}
    )
    if not (model.mtp_layer and _lacks_predictor(model, tensors)):
        return targets
    return {
        name: each for name, each in targets.items() if not name.startswith(model.optional_prefixes)
    }


def _is_spare(model: CausalLM, name: str) -> bool:
    """Scales have no target of their own."""
    is_scale = fp8_scales.is_unused(name) or bool(fp8_scales.scaled_by(name))
    return (
        is_scale
        or name.endswith(_REDUNDANT)
        or strip_model_prefix(name).startswith(model.optional_prefixes)
    )


def _copy(name: str, stored: Any, scaled: Mapping[str, Tensor], target: WeightLoader) -> None:
    """Reads only what the target keeps of a file's tensor, or to round it those rows whole."""
    if (shape := stored.get_shape()) != list(target.shape):
        raise BatonError(f"{name} has shape {shape}, but config.json implies {list(target.shape)}")
    if stored.get_dtype() == _E4M3:
        _check_scales(name, tuple(scaled[name].shape) if name in scaled else None, target)
        for window, view, kept in target.parts:
            step = (kept.width or shape[1]) if kept else 1
            factors = fp8_scales.spread(name, target.shape, scaled[name], window, step)
            view.copy_(stored[window] if kept else stored[window].float() * factors)
            if kept:
                kept.values.copy_(factors)
                if not view.is_cuda:  # the CPU's kernels read a byte of NaN as a number
                    kept.values[fp8_scales.rows_with_nan(view)] = torch.nan
    elif name in scaled:
        raise BatonError(f"{name} has scales, but its dtype is {stored.get_dtype()}, not {_E4M3}")
    else:
        for part in target.parts:
            if part.scales:
                part.fill(stored[part.window[0]])
            else:
                part.view.copy_(stored[part.window])


def _check_scales(name: str, stored: tuple[int, ...] | None, target: WeightLoader) -> None:
    if stored is None:
        raise BatonError(f"{name} is in FP8, but has no {name}_scale or {name}_scale_inv")
    _, width = fp8_scales.grid_of(name, target.shape, stored)
    if width < target.shape[1] and any(p.scales and not p.scales.width for p in target.parts):
        raise BatonError(
            f"{name} has scales for blocks, but the model was started with scales for rows; start "
            "it from a checkpoint whose quantization_config names the blocks"
        )


def _make_up(targets: dict[str, WeightLoader], device: torch.device) -> None:
    """Random weights, the same however they are divided, that keep activations healthy."""
    generator = torch.Generator(device)
    for name, target in targets.items():
        for part in target.parts:
            generator.manual_seed(zlib.crc32(name.encode()))
            whole = part.view
            if part.scales or whole.shape != target.shape:
                whole = whole.new_empty(target.shape, dtype=torch.float32 if part.scales else None)
            if whole.ndim == 1:
                whole.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
            else:
                whole.normal_(0.0, whole[0].numel() ** -0.5, generator=generator)
            if whole is not part.view:
                part.fill(whole[part.window[0]])

"""Builds the family that a config names, and fills it with a checkpoint's weights."""

import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.quantization.formats import PackedFormat
from baton.checkpoint.quantization.scheme import QuantScheme
from baton.checkpoint.weights import INDEX_FILE, awaited_tensor_names
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat
from baton.core.units import gib
from baton.core.weight_updates import TensorSpec
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.embedding import PackedHead
from baton.layers.moe import TransposableExperts
from baton.layers.parameter import FixedDtypeParameter
from baton.layers.quantization import fp8_loading, packed_loading
from baton.layers.quantization.layouts.base import StoredPackedWeight
from baton.layers.quantization.packed_loading import PackedChecker, PackedShardView
from baton.layers.quantization.registry import QuantMethodSelector
from baton.layers.weight_loader import ShardedModule, StoredTensor, WeightLoader
from baton.models import tied_embeddings
from baton.models.base import CausalLM
from baton.models.checkpoint_tensors import (
    CheckpointTensors,
    TensorNames,
    packed_formats,
    visit_tensors,
)
from baton.models.decoder import Layer
from baton.models.registry import family_of

log = logging.getLogger(__name__)

_STORED_INV_FREQ = "rotary_emb.inv_freq"  # some checkpoints store RoPE's frequencies
_GAIN = re.compile("norm|scal")  # in the name of a vector that multiplies activations
_STACK_SCALES = re.compile(r"\bexperts\.(gate_up|up|down)_proj[._](weight_)?scale(_inv)?$")
_FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by safetensors' names
_UNSCALED_FP8 = "F8_E5M2"  # a copy of gpt-oss may store its experts in it; it is widened as read


def build_on_meta(
    config: ModelConfig,
    max_len: int,
    device: torch.device,
    group: TensorParallelGroup | None = None,
    with_mtp: bool = False,
) -> CausalLM:
    """Returns one rank's part of the model, with weights that have shapes and no memory."""
    family = family_of(config)
    with torch.device("meta"):
        model = family(config, max_len, device)
        if with_mtp:
            model.add_mtp_layer()
        model.group = group or TensorParallelGroup()
        if model.group.shard.size > 1:
            model.shard_weights(model.group)
            # Untying later would make one rank capture its graphs again without the others.
            model.untie_head()
    if config.quant_scheme:
        _quantize(model, config.quant_scheme, config.folder)
    return model


def weight_size_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """Returns the memory that a module from `build_on_meta` takes once it is loaded in `dtype`."""
    return sum(
        weight.numel() * _allocated_dtype(weight, dtype).itemsize for weight in module.parameters()
    )


def load_model(
    config: ModelConfig,
    load_format: LoadFormat,
    max_len: int,
    dtype: torch.dtype,
    device: torch.device,
    group: TensorParallelGroup | None = None,
    with_mtp: bool = False,
) -> CausalLM:
    """Returns one rank's part of the model on `device`, ready to run."""
    model = build_on_meta(config, max_len, device, group, with_mtp)
    reads_files = load_format is LoadFormat.AUTO
    if with_mtp and reads_files:
        _check_mtp_layer(model, _own_names(model, read_tensor_specs(config.folder)), config.folder)
    if model.implementation != CausalLM.implementation and not model.group.shard.rank:
        log.info(
            f"{config.architecture} runs through {model.implementation}, with Baton's attention "
            "and KV cache"
        )
    if dtype is torch.float16 and model.overflows_float16 and not model.group.shard.rank:
        log.warning(
            f"{config.architecture} has activations that overflow float16, so requests may fail; "
            "pass --dtype bfloat16"
        )
    if (scheme := config.quant_scheme) and scheme.packed_formats and not model.group.shard.rank:
        types = " and ".join(sorted({each.number_type for each in scheme.packed_formats}))
        log.info(
            f"{types} weights run as weight-only: activations are not quantized, and any scales "
            "that the checkpoint has for them or for KV are not used"
        )
    _allocate(model, dtype, device)
    model.on_allocated()
    if reads_files:
        load_weights(model, config.folder)
    else:
        _init_dummy(weight_loaders(model), device)
    return model


def check_index(model: CausalLM, folder: Path) -> None:
    """Raises if the index of shards shows that weights yet to be downloaded would not load."""
    names = TensorNames(awaited_tensor_names(folder), model.quant_scheme)
    if not (stored := {model.weight_name(name): name for name in names.weights}):
        return
    index = folder / INDEX_FILE
    if model.mtp_layer:
        _check_mtp_layer(model, stored, index)
    _check_stack_scales(model, stored, index)
    _check_tower(model, stored, index)
    loaders = _required_loaders(model, partial(weight_loaders, model), stored)
    for own, name in stored.items():
        if own not in loaders:
            if not (_needs_no_loader(model, name) or names.is_packed_bias(name)):
                raise BatonError(f"{index} lists {name}, which config.json has no place for")
        elif packed := names.packed.get(name):
            packed.layout.check_dimensions(packed.stem, packed.format, loaders[own].shape)
        else:
            packed_loading.check_takes_plain(name, loaders[own])
    if missing := [name for name in loaders if name not in stored]:
        raise BatonError(f"{index} lacks {len(missing)} weights, such as {missing[0]}")


def load_module(
    module: nn.Module,
    folder: Path | None,
    scheme: QuantScheme | None,
    own_name: Callable[[str], str | None],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Tensor]:
    """Allocates an unquantized module from meta, and fills it from `folder` or else at random.

    `own_name` gives the module's name for a stored tensor. Returns the tensors that it gives None.
    """
    _allocate(module, dtype, device)
    loaders, others = module_loaders(module), dict[str, Tensor]()
    if folder is None:
        _init_dummy(loaders, device)
        return others

    def keep_other(path: Path, name: str, stored: StoredTensor) -> None:
        if own_name(name) is None:
            others[name] = stored[...].clone()

    tensors = CheckpointTensors(folder, scheme)
    tensors.visit_plain(keep_other)
    _fill(tensors, loaders, lambda name: own_name(name) or name, others.__contains__)
    return others


def weight_loaders(model: CausalLM, stacked_experts: bool = False) -> dict[str, WeightLoader]:
    """Returns a loader for each tensor of a checkpoint, by its `weight_name`."""
    loaders = module_loaders(model, stacked_experts)
    tied_embeddings.merge_head_loader(model, loaders)
    return loaders


def module_loaders(root: nn.Module, stacked_experts: bool = False) -> dict[str, WeightLoader]:
    """Returns a loader for each tensor that fills a module, by its name inside that module."""
    loaders: dict[str, WeightLoader] = {}
    for path, module in root.named_modules():
        if isinstance(module, ShardedModule) and stacked_experts:
            loaders.update(module.stacked_weight_loaders(path))
        elif isinstance(module, ShardedModule):
            loaders.update(module.weight_loaders(path))
        else:
            for name, weight in module.named_parameters(path, recurse=False):
                loaders[name] = WeightLoader.into(weight)
    return loaders


def read_tensor_specs(folder: Path) -> list[TensorSpec]:
    """Lists a checkpoint's tensors, reading only the files' headers."""
    specs = []

    def add_spec(path: Path, name: str, stored: StoredTensor) -> None:
        dtype = _FLOAT_DTYPES.get(stored.get_dtype(), stored.get_dtype())
        specs.append(TensorSpec(name, tuple(stored.get_shape()), dtype))

    visit_tensors(folder, add_spec)
    return specs


def load_weights(model: CausalLM, folder: Path) -> None:
    """Fills the model from a checkpoint's files. It unties a head that is stored and differs."""
    tensors = CheckpointTensors(folder, model.quant_scheme)
    if not model.lm_head and _stores_another_head(model, tensors):
        model.untie_head()
    names = {model.weight_name(name): name for name in tensors.weights}
    _check_stack_scales(model, names, folder)
    _check_tower(model, names, folder)
    loaders = _required_loaders(model, partial(weight_loaders, model), names)
    _fill(tensors, loaders, model.weight_name, partial(_is_unused, model))
    if not model.group.shard.rank:
        _log_dequantized(model, tensors, loaders)


class WeightMatcher:
    """Checks that the tensors of a weight update fit the model, before any is written.

    It holds views of the weights. They outlive a sleep, but cannot be made during one.
    """

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._loaders = {stacked: weight_loaders(model, stacked) for stacked in (False, True)}

    def check_folder(self, folder: Path) -> None:
        """Raises unless the checkpoint fills every weight and nothing else."""
        tensors = CheckpointTensors(folder, self._model.quant_scheme)
        specs = [
            each for each in read_tensor_specs(folder) if each.name not in tensors.packed_parts
        ]
        loaders, checker = self._match(specs, tensors), PackedChecker()

        def check(name: str, stored: StoredPackedWeight) -> None:
            if loader := loaders.get(self._model.weight_name(name)):
                checker.check(stored, loader)
            elif not _is_unused(self._model, name):
                raise BatonError(f"the model has no place for {name}")

        tensors.visit_packed(check)

    def match(self, tensors: Collection[TensorSpec]) -> dict[str, WeightLoader]:
        """Returns the loaders of a trainer's tensors, which must fill every weight and no more."""
        names = TensorNames([tensor.name for tensor in tensors], self._model.quant_scheme)
        if names.packed:
            raise BatonError(f"{min(names.packed)} is packed, and so can come only from a folder")
        return self._match(tensors, None)

    def _match(
        self, tensors: Collection[TensorSpec], files: CheckpointTensors | None
    ) -> dict[str, WeightLoader]:
        """Checks the tensors that are not packed. Only those of `files` may be in FP8."""
        packed = set(map(self._model.weight_name, files.packed if files else ()))
        names = _own_names(self._model, tensors) | packed
        required = _required_loaders(self._model, self._loaders.__getitem__, names)
        if not files and _lacks_tower(self._model, names):  # the trainer has left it as it is
            towers = self._model.tower_prefixes
            required = {
                name: each for name, each in required.items() if not name.startswith(towers)
            }
        shapes = {self._model.weight_name(tensor.name): tensor.shape for tensor in tensors}
        loaders = {name: each.for_shape(shapes.get(name, ())) for name, each in required.items()}
        missing = {name: loader for name, loader in loaders.items() if name not in packed}
        scale_shapes = {fp8_loading.weight_of_scale(each.name): each.shape for each in tensors}
        plain_dtypes = {*_FLOAT_DTYPES.values(), *([_UNSCALED_FP8] if files else [])}
        for tensor in tensors:
            if (loader := missing.pop(self._model.weight_name(tensor.name), None)) is None:
                is_zeros = files and files.is_packed_bias(tensor.name)
                if not (is_zeros or _needs_no_loader(self._model, tensor.name)):
                    raise BatonError(f"the model has no place for {tensor.name}")
                continue
            packed_loading.check_takes_plain(tensor.name, loader)
            if tensor.shape != loader.shape:
                raise BatonError(
                    f"{tensor.name} has shape {list(tensor.shape)}, not {list(loader.shape)}"
                )
            if tensor.dtype == fp8_loading.STORED_DTYPE and files:
                fp8_loading.check_scales(tensor.name, scale_shapes.get(tensor.name), loader)
            elif tensor.dtype not in plain_dtypes:
                known = ", ".join(_FLOAT_DTYPES.values())
                raise BatonError(f"{tensor.name} has dtype {tensor.dtype}, not one of {known}")
            elif tensor.name in scale_shapes:
                raise BatonError(f"{tensor.name} has scales, but is in {tensor.dtype}")
        if missing:
            raise BatonError(f"{len(missing)} weights are missing, such as {next(iter(missing))}")
        return loaders


def _quantize(model: CausalLM, scheme: QuantScheme, folder: Path) -> None:
    stored = packed_formats(folder, scheme) if scheme.packed_formats else {}
    packed = {model.module_path(model.weight_name(name)): each for name, each in stored.items()}
    selector = QuantMethodSelector(scheme, model.weight_renames, packed or None)
    model.quant_scheme = scheme
    with torch.device("meta"):
        model.quantize(selector)
        for path, module in model.named_modules(prefix="model"):
            if isinstance(module, Layer):
                module.quantize(selector, path)
        # A tied head stays unquantized, because an update may fill it from the embeddings.
        if not model.ties_head and model.head.weight.shape == model.embeddings.weight.shape:
            head = packed.get(model.module_path(tied_embeddings.LM_HEAD_NAME))
            if head and isinstance(head.format, PackedFormat):
                model.lm_head = PackedHead(model.head, head.format)


def _allocate(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    allocated = {
        name: torch.empty(weight.shape, dtype=_allocated_dtype(weight, dtype), device=device)
        for name, weight in module.named_parameters()
    }
    module.load_state_dict(allocated, assign=True)


def _allocated_dtype(weight: Tensor, model_dtype: torch.dtype) -> torch.dtype:
    return weight.dtype if type(weight) is FixedDtypeParameter else model_dtype


def _fill(
    tensors: CheckpointTensors,
    loaders: dict[str, WeightLoader],
    own_name: Callable[[str], str],
    is_unused: Callable[[str], bool],
) -> None:
    """Gives each loader its tensor. Raises if either is left over, except for unused tensors."""
    missing, checker = dict(loaders), PackedChecker()
    scales: dict[str, Tensor] = {}  # of FP8 weights, by the name of their weight

    def read_scales(path: Path, name: str, stored: StoredTensor) -> None:
        if weight_name := fp8_loading.weight_of_scale(name):
            scales[weight_name] = stored[...].clone()

    def is_absent_bias(name: str, stored: StoredTensor) -> bool:
        return tensors.is_packed_bias(name) and not stored[...].any()

    def load(path: Path, name: str, stored: StoredTensor) -> None:
        if (loader := missing.pop(own_name(name), None)) is not None:
            _load_tensor(name, stored, scales.get(name), loader.for_shape(stored.get_shape()))
        elif not (_is_auxiliary(name) or is_unused(name) or is_absent_bias(name, stored)):
            raise BatonError(f"{path} holds {name}, which config.json has no place for")

    def load_packed(name: str, stored: StoredPackedWeight) -> None:
        if (loader := missing.pop(own_name(name), None)) is not None:
            packed_loading.load_packed(checker.check(stored, loader), loader)
        elif not is_unused(name):
            raise BatonError(f"{tensors.folder} holds {name}, which config.json has no place for")

    tensors.visit_plain(read_scales)  # they may be in another file than their weight
    tensors.visit_plain(load)
    tensors.visit_packed(load_packed)
    if missing:
        first = next(iter(missing))
        raise BatonError(f"{tensors.folder} lacks {len(missing)} weights, such as {first}")


def _log_dequantized(
    model: CausalLM, tensors: CheckpointTensors, loaders: dict[str, WeightLoader]
) -> None:
    sizes = {
        name: size_bytes
        for name in tensors.packed
        if (loader := loaders.get(model.weight_name(name)))
        and (size_bytes := packed_loading.dequantized_bytes(loader))
    }
    if sizes:
        log.info(
            f"{len(sizes):,} of {len(tensors.packed):,} packed weights are kept dequantized, in "
            f"{gib(sum(sizes.values()))}; one is {max(sizes, key=sizes.__getitem__)}"
        )


def _stores_another_head(model: CausalLM, tensors: CheckpointTensors) -> bool:
    """Returns whether the files hold both the embeddings and a head, and the two may differ."""
    names = tied_embeddings.embeddings_name(model), tied_embeddings.LM_HEAD_NAME
    if any(model.weight_name(name) in names for name in tensors.packed):
        return set(names) <= set(map(model.weight_name, tensors.weights))
    found: list[Tensor] = []

    def collect(path: Path, name: str, stored: StoredTensor) -> None:
        if model.weight_name(name) in names:
            found.append(stored[...])  # a view of the mapped file

    tensors.visit_plain(collect)
    if len(found) < 2:
        return False
    # In FP8, equal bytes may have different scales.
    is_comparable = found[0].dtype is found[1].dtype is not torch.float8_e4m3fn
    return not (is_comparable and torch.equal(found[0], found[1]))


def _own_names(model: CausalLM, tensors: Collection[TensorSpec]) -> set[str]:
    return {model.weight_name(tensor.name) for tensor in tensors}


def _has_stacked_experts(own_names: Iterable[str]) -> bool:
    return any(name.endswith("experts.down_proj") for name in own_names)


def _lacks_mtp_layer(model: CausalLM, own_names: Collection[str]) -> bool:
    return not any(name.startswith(model.optional_prefixes) for name in own_names)


def _check_mtp_layer(model: CausalLM, own_names: Collection[str], source: Path) -> None:
    if _lacks_mtp_layer(model, own_names):
        raise BatonError(
            f"--speculative-config: mtp needs a prediction layer, and {source} has no "
            f"weights named model.{model.optional_prefixes[0]}*; ngram needs none"
        )


def _lacks_tower(model: CausalLM, own_names: Collection[str]) -> bool:
    towers = model.tower_prefixes
    return bool(towers) and not any(name.startswith(towers) for name in own_names)


def _check_tower(model: CausalLM, own_names: Collection[str], source: Path) -> None:
    if _lacks_tower(model, own_names):
        raise BatonError(
            f"{source} has no weights for the vision tower, {model.tower_prefixes[0]}*; pass "
            "--language-model-only"
        )


def _check_stack_scales(model: CausalLM, stored: Mapping[str, str], source: Path) -> None:
    """Raises if stacked experts have scales that no layer reads. `stored` is by own name."""
    has_readers = any(isinstance(module, TransposableExperts) for module in model.modules())
    for own, name in stored.items():
        if has_readers and own.endswith(fp8_loading.STACK_SCALES):
            continue
        if _STACK_SCALES.search(own) and not _is_unused(model, name):
            kind = model.quant_scheme.name.upper() if model.quant_scheme else "FP8"
            raise BatonError(
                f"{source} lists {name}, so it stacks all experts in {kind}, and Baton reads that "
                "only with a tensor for each expert; serve the unquantized checkpoint with "
                "--quantization fp8"
            )


def _required_loaders(
    model: CausalLM,
    loaders_of: Callable[[bool], dict[str, WeightLoader]],
    own_names: Collection[str],
) -> dict[str, WeightLoader]:
    """Returns the loaders that these names have to fill. `loaders_of` takes `stacked_experts`.

    Few trainers have the MTP layer, so an update with none of its tensors leaves it as it is.
    Qwen3.5 stacks the experts of every layer but that one.
    """
    optional = model.optional_prefixes
    is_stacked = _has_stacked_experts(name for name in own_names if not name.startswith(optional))
    loaders = tied_embeddings.adapt_loaders(model, loaders_of(is_stacked), own_names)
    if not model.mtp_layer:
        return loaders
    required = {name: loader for name, loader in loaders.items() if not name.startswith(optional)}
    if mtp_names := [name for name in own_names if name.startswith(optional)]:
        mtp_loaders = loaders_of(_has_stacked_experts(mtp_names)).items()
        required |= {name: loader for name, loader in mtp_loaders if name.startswith(optional)}
    return required


def _is_unused(model: CausalLM, name: str) -> bool:
    return model.weight_name(name).startswith(model.optional_prefixes + model.unused_prefixes)


def _is_auxiliary(name: str) -> bool:
    return fp8_loading.is_auxiliary(name) or name.endswith(_STORED_INV_FREQ)


def _needs_no_loader(model: CausalLM, name: str) -> bool:
    return _is_auxiliary(name) or _is_unused(model, name)


def _load_tensor(
    name: str, stored: StoredTensor, scales: Tensor | None, loader: WeightLoader
) -> None:
    """Reads this rank's part of a stored tensor into the model."""
    packed_loading.check_takes_plain(name, loader)
    if (shape := stored.get_shape()) != list(loader.shape):
        raise BatonError(f"{name} has shape {shape}, but config.json implies {list(loader.shape)}")
    if stored.get_dtype() == fp8_loading.STORED_DTYPE:
        fp8_loading.load_fp8(name, stored, scales, loader)
    elif scales is not None:
        raise BatonError(
            f"{name} has scales, but its dtype is {stored.get_dtype()}, not "
            f"{fp8_loading.STORED_DTYPE}"
        )
    else:
        for part in loader.parts:
            part.load(stored)


def _init_dummy(loaders: dict[str, WeightLoader], device: torch.device) -> None:
    """Fills in random weights that keep activations near unit size, the same for any sharding."""
    generator = torch.Generator(device)
    for name, loader in loaders.items():
        for part in loader.parts:
            generator.manual_seed(zlib.crc32(name.encode()))
            if isinstance(part, PackedShardView):
                part.fill_random(loader.shape, generator)
                continue
            full = part.view
            if part.is_quantized or full.shape != loader.shape:
                dtype = torch.float32 if part.is_quantized else None
                full = full.new_empty(loader.shape, dtype=dtype)
            if full.ndim <= 1:
                full.normal_(1.0 if _GAIN.search(name) else 0.0, 0.02, generator=generator)
            else:
                full.normal_(0.0, full[0].numel() ** -0.5, generator=generator)
            if full is not part.view:
                part.fill(full[part.window[0]])

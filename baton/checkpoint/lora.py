"""Reads a LoRA adapter as PEFT saves it, and refuses what no model could apply.

It reads only the header of the weights. Whether their shapes fit a model is for its ranks to check.
"""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from baton.checkpoint import files
from baton.checkpoint.lora_config import LoraConfig
from baton.core.errors import BatonError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLE_FILE = "adapter_model.bin"

# By safetensors' names: torch's name, and the size in bytes.
_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
}
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_NAME_CHARACTERS = 512  # errors and logs quote the names of tensors
_PEFT_PREFIX = "base_model.model."
_WRAPPER = ".base_layer"
# A trainer's own state dict has the adapter's name after the factor's. A saved one does not.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<factor>[AB])(?:\.[\w-]+)?\.weight"
    r"|embedding_(?P<embedding_factor>[AB])(?:\.[\w-]+)?)"
)


class AdapterTensor(NamedTuple):
    """A tensor of an adapter, and where it is in the weights file."""

    name: str
    dtype: str  # torch's name
    shape: tuple[int, ...]
    start: int  # in bytes
    stop: int


class LoraUpdate(NamedTuple):
    """The update scale * B @ A of one weight, or of each matrix in a stack of experts."""

    weight_name: str  # in transformers' model
    a: AdapterTensor  # [matrices * rank, inputs]
    b: AdapterTensor  # [outputs, rank * matrices]
    rank: int
    scale: float
    is_embedding: bool  # its inputs are the vocabulary

    @property
    def shape(self) -> tuple[int, int, int]:
        """The matrices, outputs and inputs of the weight that it fits."""
        return self.a.shape[0] // self.rank, self.b.shape[0], math.prod(self.a.shape[1:])


class LoraAdapter(NamedTuple):
    """Every tensor of an adapter, by its purpose."""

    updates: list[LoraUpdate]
    # By their names in the model. PEFT adds copies of the embeddings and the head, if it adapts
    # either. A rank accepts only those that equal the model's.
    base_weights: dict[str, AdapterTensor]
    peft_version: tuple[int, ...] | None

    @property
    def rank(self) -> int:
        return max(update.rank for update in self.updates)

    def check_rank(self, max_rank: int) -> None:
        highest = max(self.updates, key=lambda update: update.rank)
        if highest.rank > max_rank:
            raise BatonError(
                f"the adapter has rank {highest.rank} for {highest.weight_name}, and "
                f"--max-lora-rank is {max_rank}; raise it"
            )


_Size = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def adapter_files(folder: Path) -> tuple[Path, Path]:
    """Returns the paths of an adapter's config and weights."""
    config, weights = folder / CONFIG_FILE, folder / WEIGHTS_FILE
    if not config.is_file():
        raise BatonError(f"{folder} has no {CONFIG_FILE}; give a folder that PEFT saved")
    if weights.is_file():
        return config, weights
    if (folder / _PICKLE_FILE).exists():
        raise BatonError(
            f"{folder} has only {_PICKLE_FILE}, and Baton reads no pickle files; save the adapter "
            "with safe_serialization=True"
        )
    raise BatonError(f"{folder} has no {WEIGHTS_FILE}")


def header_size_bytes(weights: bytes | memoryview) -> int:
    """Returns the size of all that comes before the tensors in a safetensors file."""
    json_bytes = int.from_bytes(weights[:_LENGTH_BYTES], "little")
    if _LENGTH_BYTES + json_bytes > len(weights) or json_bytes > _MAX_HEADER_BYTES:
        raise BatonError(f"{WEIGHTS_FILE} is not a safetensors file, or is cut short")
    return _LENGTH_BYTES + json_bytes


def parse_adapter(config: bytes, weights: bytes | memoryview, size_bytes: int = 0) -> LoraAdapter:
    """Describes the adapter whose two files have these contents.

    `weights` may be only the header, if `size_bytes` gives the size of its whole file.
    """
    settings = files.parse(LoraConfig, config.decode("utf-8-sig", "replace"), CONFIG_FILE)
    factors: defaultdict[str, dict[str, AdapterTensor]] = defaultdict(dict)  # by module
    base_weights = {}
    for tensor in _read_header(weights, size_bytes or len(weights)):
        name = tensor.name.removeprefix(_PEFT_PREFIX)
        if match := _FACTOR.fullmatch(name):
            pair, factor = factors[match["module"]], match["factor"] or match["embedding_factor"]
            if factor in pair:
                raise BatonError(f"{pair[factor].name} and {tensor.name} are for the same module")
            pair[factor] = tensor
        elif name.endswith("bias") and (settings.bias != "none" or ".lora_" in name):
            raise BatonError(f"{WEIGHTS_FILE} has {tensor.name}; an adapter cannot have biases")
        elif ".lora_" in name:
            raise BatonError(f"{WEIGHTS_FILE} has {tensor.name}, which plain LoRA has no use for")
        else:
            base_weights[name.replace(_WRAPPER, "")] = tensor
    if not factors:
        raise BatonError(f"{WEIGHTS_FILE} has no tensor named lora_A or lora_B")
    updates = [_update(settings, module, pair) for module, pair in factors.items()]
    return LoraAdapter(updates, base_weights, settings.version)


def _update(config: LoraConfig, module: str, pair: dict[str, AdapterTensor]) -> LoraUpdate:
    if len(pair) < 2:
        [(factor, tensor)] = pair.items()
        raise BatonError(f"{tensor.name} has no lora_{'B' if factor == 'A' else 'A'} beside it")
    a, b = pair["A"], pair["B"]
    # PEFT wraps a module once for each of its targeted parameters. The last one is outermost.
    depth, module = module.count(_WRAPPER), module.replace(_WRAPPER, "")
    parameters = config.parameters_of(module)
    if depth >= max(len(parameters), 1):
        raise BatonError(f"{a.name} matches nothing in target_parameters of {CONFIG_FILE}")
    weight_name = f"{module}.{parameters[-1 - depth] if parameters else 'weight'}"
    key = weight_name if parameters else module
    rank = config.rank_of(key)
    # Those of a vision tower's convolution have further dimensions.
    are_matrices = len(a.shape) == len(b.shape) >= 2 and all(a.shape + b.shape)
    if not are_matrices or a.shape[0] != math.prod(b.shape[1:]):
        raise BatonError(
            f"{a.name} has shape {list(a.shape)} and its lora_B {list(b.shape)}; they must be "
            "[rank, inputs] and [outputs, rank]"
        )
    if a.shape[0] % rank if parameters else a.shape[0] != rank:
        raise BatonError(
            f"{a.name} has shape {list(a.shape)}, but {CONFIG_FILE} gives it rank {rank}"
        )
    return LoraUpdate(weight_name, a, b, rank, config.scale_of(key), ".lora_embedding_" in a.name)


def _read_header(weights: bytes | memoryview, size_bytes: int) -> list[AdapterTensor]:
    """Decodes one entry at a time. A single call would hold the GIL, which a rank's steps need."""
    data_start = header_size_bytes(weights)
    try:
        text = bytes(weights[_LENGTH_BYTES:data_start])
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{WEIGHTS_FILE} has a damaged header: {error}") from error
    header.pop("__metadata__", None)
    tensors = []
    for name, raw in header.items():
        if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
            raise BatonError(f"{WEIGHTS_FILE} has {name[:100]!r}, which cannot name a tensor")
        try:
            entry = msgspec.json.decode(raw, type=_HeaderEntry)
        except (ValueError, RecursionError) as error:
            raise BatonError(f"{WEIGHTS_FILE} gives {name} no dtype, shape or place") from error
        if entry.dtype not in _DTYPES:
            raise BatonError(f"{name} has dtype {entry.dtype}, not one of {', '.join(_DTYPES)}")
        dtype, element_bytes = _DTYPES[entry.dtype]
        start, stop = (data_start + offset for offset in entry.data_offsets)
        if stop > size_bytes or stop - start != math.prod(entry.shape) * element_bytes:
            raise BatonError(f"{WEIGHTS_FILE} is damaged or cut short: it lacks part of {name}")
        tensors.append(AdapterTensor(name, dtype, entry.shape, start, stop))
    return tensors

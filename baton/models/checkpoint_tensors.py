"""Reads the tensors in a checkpoint's files, and finds those that make up packed weights."""

import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.checkpoint.quantization.scheme import QuantScheme
from baton.checkpoint.weights import indexed_tensor_names, weight_file_names
from baton.core.errors import BatonError
from baton.core.weight_updates import TensorSpec
from baton.layers.quantization.layouts.base import StoredPackedWeight
from baton.layers.quantization.layouts.registry import find_packed
from baton.layers.quantization.registry import ModuleFormat
from baton.layers.weight_loader import StoredTensor

Visitor = Callable[[Path, str, StoredTensor], None]

FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by safetensors' names


def visit_tensors(folder: Path, visit: Visitor) -> None:
    for path in (folder / name for name in weight_file_names(folder)):
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    visit(path, name, file.get_slice(name))
        except (OSError, SafetensorError) as error:
            raise BatonError(f"cannot read {path}: {error}") from error


def read_tensor_specs(folder: Path) -> list[TensorSpec]:
    """Lists a checkpoint's tensors, reading only the files' headers."""
    specs = []

    def add_spec(path: Path, name: str, stored: StoredTensor) -> None:
        dtype = FLOAT_DTYPES.get(stored.get_dtype(), stored.get_dtype())
        specs.append(TensorSpec(name, tuple(stored.get_shape()), dtype))

    visit_tensors(folder, add_spec)
    return specs


class TensorNames:
    """The names in a checkpoint, where the tensors of a packed weight count as that weight."""

    def __init__(self, names: Collection[str], scheme: QuantScheme | None) -> None:
        self.packed = {each.weight_name: each for each in find_packed(set(names), scheme)}
        self.packed_parts = {name for each in self.packed.values() for name in each.tensor_names}
        self.plain = [name for name in names if name not in self.packed_parts]
        if twice := self.packed.keys() & self.plain:
            raise BatonError(f"{min(twice)} is stored both packed and as it is")
        self.weights = [*self.plain, *self.packed]

    def is_packed_bias(self, name: str) -> bool:
        """AutoGPTQ stores a bias of zeros for a packed layer that has none."""
        return name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in self.packed


class CheckpointTensors(TensorNames):
    """The tensors in a folder."""

    def __init__(self, folder: Path, scheme: QuantScheme | None) -> None:
        self.folder = folder
        names: list[str] = []
        visit_tensors(folder, lambda path, name, stored: names.append(name))
        super().__init__(names, scheme)

    def visit_plain(self, visit: Visitor) -> None:
        """Visits the tensors that belong to no packed weight."""

        def visit_if_plain(path: Path, name: str, stored: StoredTensor) -> None:
            if name not in self.packed_parts:
                visit(path, name, stored)

        visit_tensors(self.folder, visit_if_plain)

    def visit_packed(self, visit: Callable[[str, StoredPackedWeight], None]) -> None:
        """Visits each packed weight, once the files of all its tensors have been opened."""
        owners = {name: each for each in self.packed.values() for name in each.tensor_names}
        found: dict[str, dict[str, Tensor]] = {}  # by stem; they are views of the mapped files

        def collect(path: Path, name: str, stored: StoredTensor) -> None:
            if owner := owners.get(name):
                found.setdefault(owner.stem, {})[name] = stored[...]
                if len(found[owner.stem]) == len(owner.suffixes):
                    visit(owner.weight_name, owner.open(found.pop(owner.stem)))

        if owners:
            visit_tensors(self.folder, collect)


def packed_formats(folder: Path, scheme: QuantScheme) -> dict[str, ModuleFormat]:
    """Returns the format of each packed weight by its name, as far as the folder shows it yet.

    Before the weights are fetched, it may have their index or nothing at all.
    """
    names: TensorNames | None = None
    with suppress(BatonError):  # whatever is wrong with the files is reported when they are loaded
        names = CheckpointTensors(folder, scheme)
    names = names or TensorNames(indexed_tensor_names(folder), scheme)
    formats = {name: ModuleFormat(each.format) for name, each in names.packed.items()}

    def add_order(name: str, stored: StoredPackedWeight) -> None:
        if (
            stored.format.has_activation_order
            and (order := stored.stored_group_index()) is not None
        ):
            formats[name] = ModuleFormat(stored.format, zlib.crc32(order.long().numpy().tobytes()))

    has_order = any(each.has_activation_order for each in scheme.packed_formats)
    if has_order and isinstance(names, CheckpointTensors):
        names.visit_packed(add_order)
    return formats

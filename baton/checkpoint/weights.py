"""Lists the files that hold a checkpoint's weights."""

from pathlib import Path

from pydantic import BaseModel

from baton.checkpoint import files
from baton.core.errors import BatonError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class _Index(BaseModel):
    weight_map: dict[str, str]


def indexed_tensor_names(folder: Path) -> list[str]:
    """Returns the names in the index of shards, if there is one."""
    has_index = (folder / INDEX_FILE).exists()
    return list(files.read(_Index, folder / INDEX_FILE).weight_map) if has_index else []


def awaited_tensor_names(folder: Path) -> list[str]:
    """Returns the names in the index of shards, as long as none of the weights are there.

    Once they are, only their own headers count: an index may be out of date.
    """
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return []
    weight_map = files.read(_Index, folder / INDEX_FILE).weight_map
    has_shards = any((folder / name).exists() for name in set(weight_map.values()))
    return [] if has_shards else list(weight_map)


def weight_file_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return sorted(set(files.read(_Index, folder / INDEX_FILE).weight_map.values()))
    raise BatonError(f"{folder} has no {SINGLE_FILE} or index of shards; only safetensors are read")

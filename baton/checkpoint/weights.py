"""Which files hold a checkpoint's weights, and what tells that checkpoint from others."""

import hashlib
import json
from pathlib import Path

from pydantic import BaseModel

from baton.checkpoint import files
from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # how pictures are read
_SAMPLE_BYTES = 4096


class _Index(BaseModel):
    weight_map: dict[str, str]


def weight_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return sorted(set(files.read(_Index, folder / INDEX_FILE).weight_map.values()))
    raise BatonError(f"{folder} has no {SINGLE_FILE} or index of shards; only safetensors are read")


def identity(config: ModelConfig, load_format: LoadFormat) -> str:
    """A digest of the configs and of a piece of every tensor. Call it on weights that have loaded.

    Quantization follows it in words, so that a refusal between two nodes shows it.

    Hashing all of a large model would add minutes to its start, and a fine-tune differs from its
    base throughout the tensors that it changes.
    """
    digest = hashlib.sha256(f"{load_format} {config.text}".encode())
    for path in (config.folder / name for name in PROCESSOR_FILES):
        digest.update(path.read_bytes() if path.exists() else b"")
    for name in weight_names(config.folder) if load_format is LoadFormat.AUTO else []:
        with (config.folder / name).open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            digest.update(header)
            for tensor, entry in json.loads(header).items():
                if tensor != "__metadata__":
                    begin, end = entry["data_offsets"]
                    file.seek(8 + len(header) + begin)
                    digest.update(file.read(min(end - begin, _SAMPLE_BYTES)))
    return digest.hexdigest()[:32] + (" in fp8" if config.fp8 else "")

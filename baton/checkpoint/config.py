"""A model's config.json, as far as every family has it in common."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import AliasChoices, BaseModel, Field, JsonValue, PositiveInt

from baton.checkpoint import files

T = TypeVar("T")
JsonObject = dict[str, JsonValue]


class _Ends(BaseModel):
    eos_token_id: int | list[int] | None = None

    def ids(self) -> list[int]:
        return (
            [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []
        )


class _Common(_Ends):
    architectures: list[str] = Field(min_length=1)
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))


@dataclass(frozen=True)
class ModelConfig:
    folder: Path
    text: str  # the whole file, overrides applied; each family parses its own part
    architecture: str
    vocab_size: int
    max_positions: int
    dtype: str | None
    eos_token_ids: tuple[int, ...]

    @classmethod
    def read(cls, folder: Path, overrides: str = "{}") -> Self:
        stored = files.read(JsonObject, folder / "config.json")
        merged = stored | files.parse(JsonObject, overrides, "--hf-overrides")
        text = json.dumps(merged, sort_keys=True)
        common = files.parse(_Common, text, "config.json")
        generation = files.read(_Ends, folder / "generation_config.json", if_missing="{}")
        return cls(
            folder=folder,
            text=text,
            architecture=common.architectures[0],
            vocab_size=common.vocab_size,
            max_positions=common.max_position_embeddings,
            dtype=common.dtype,
            eos_token_ids=tuple(sorted({*common.ids(), *generation.ids()})),
        )

    def parse(self, kind: type[T]) -> T:
        return files.parse(kind, self.text, "config.json")

"""A model's config.json, as far as every family has it in common."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import AliasChoices, BaseModel, Field, JsonValue, PositiveInt

from baton.checkpoint import files
from baton.checkpoint.quantization import Fp8Scheme, Quantized
from baton.core.errors import BatonError
from baton.core.request import REPETITION_PENALTIES
from baton.core.settings import Quantization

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


class _Generation(_Ends):
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=REPETITION_PENALTIES[0], le=REPETITION_PENALTIES[1]
    )
    max_new_tokens: PositiveInt | None = None


@dataclass(frozen=True)
class SamplingDefaults:
    """For what a request leaves out: generation_config.json's values, or else OpenAI's."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class ModelConfig:
    folder: Path
    text: str  # the whole file, overrides applied; each family parses its own part
    architecture: str
    vocab_size: int
    max_positions: int
    dtype: str | None
    eos_token_ids: tuple[int, ...]
    sampling: SamplingDefaults
    fp8: Fp8Scheme | None = None  # how the layers keep their weights

    @classmethod
    def read(
        cls, folder: Path, overrides: str = "{}", quantization: Quantization = Quantization.NONE
    ) -> Self:
        stored = files.read(JsonObject, folder / "config.json")
        merged = stored | files.parse(JsonObject, overrides, "--hf-overrides")
        text = json.dumps(merged, sort_keys=True)
        flat = json.dumps(_text_settings(merged) | merged)
        common = files.parse(_Common, flat, "config.json")
        fp8 = files.parse(Quantized, flat, "config.json").scheme()
        generation = files.read(_Generation, folder / "generation_config.json", if_missing="{}")
        sampling = generation.model_dump(exclude={"eos_token_id"}, exclude_none=True)
        return cls(
            folder=folder,
            text=text,
            architecture=common.architectures[0],
            vocab_size=common.vocab_size,
            max_positions=common.max_position_embeddings,
            dtype=common.dtype,
            eos_token_ids=tuple(sorted({*common.ids(), *generation.ids()})),
            sampling=SamplingDefaults(**sampling),
            fp8=fp8 or (Fp8Scheme() if quantization is Quantization.FP8 else None),
        )

    def check_length(self, max_model_len: int | None) -> None:
        if (max_model_len or 0) > self.max_positions:
            raise BatonError(
                f"--max-model-len is {max_model_len:,}, but the model's "
                f"max_position_embeddings is {self.max_positions:,}; --hf-overrides can raise that"
            )

    def parse(self, kind: type[T]) -> T:
        return files.parse(kind, self.text, "config.json")


def _text_settings(config: JsonObject) -> JsonObject:
    """A model that reads pictures keeps these with its language model's settings."""
    inner = config.get("text_config")
    names = ("vocab_size", "max_position_embeddings", "quantization_config")
    return {name: inner[name] for name in names if name in inner} if isinstance(inner, dict) else {}

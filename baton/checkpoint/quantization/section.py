"""The quantization key of a config.json, and the table of the methods that it may name."""

from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field, JsonValue, field_validator

from baton.checkpoint.quantization.awq import AwqConfig
from baton.checkpoint.quantization.compressed_tensors import CompressedTensorsConfig
from baton.checkpoint.quantization.fp8 import Fp8Config
from baton.checkpoint.quantization.gptq import GptqConfig
from baton.checkpoint.quantization.modelopt import ModelOptConfig
from baton.checkpoint.quantization.mxfp4 import Mxfp4Config
from baton.checkpoint.quantization.scheme import QuantScheme

_Method = Annotated[
    Fp8Config | AwqConfig | GptqConfig | CompressedTensorsConfig | Mxfp4Config | ModelOptConfig,
    Field(discriminator="quant_method"),
]


class QuantizationSection(BaseModel):
    """Early compressed-tensors files use the key's second name."""

    quantization_config: _Method | None = Field(
        None, validation_alias=AliasChoices("quantization_config", "compression_config")
    )

    @field_validator("quantization_config", mode="before")
    @classmethod
    def _name_the_method(cls, stored: JsonValue) -> JsonValue:
        """Earlier versions of ModelOpt leave `quant_method` out."""
        if isinstance(stored, dict) and "quant_algo" in stored:
            return {"quant_method": "modelopt", **stored}
        return stored

    def scheme(self) -> QuantScheme | None:
        return self.quantization_config.scheme() if self.quantization_config else None

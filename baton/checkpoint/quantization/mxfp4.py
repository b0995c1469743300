"""The config of transformers' `mxfp4` method, in which gpt-oss is published."""

from typing import Literal

from pydantic import BaseModel

from baton.checkpoint.quantization.fields import Pattern
from baton.checkpoint.quantization.formats import (
    MXFP4_GROUP_SIZE,
    Layout,
    NumberType,
    PackedFormat,
)
from baton.checkpoint.quantization.scheme import QuantScheme, Rule


class Mxfp4Config(BaseModel):
    quant_method: Literal["mxfp4"]
    modules_to_not_convert: list[Pattern] | None = None

    def scheme(self) -> QuantScheme:
        """Only experts are ever quantized."""
        ignored = tuple(rf"(?:{entry})(?:\.|$)" for entry in self.modules_to_not_convert or ())
        weights = PackedFormat(Layout.GPT_OSS, NumberType.MXFP4, MXFP4_GROUP_SIZE)
        return QuantScheme((Rule(None, ignored), Rule(weights, (r".*\.experts\.",))))

"""The config of transformers' `fp8` and `fbgemm_fp8` methods."""

from typing import Literal

from pydantic import BaseModel, PositiveFloat

from baton.checkpoint.quantization.fields import Fp8Block, Pattern
from baton.checkpoint.quantization.formats import Fp8Format
from baton.checkpoint.quantization.scheme import QuantScheme, Rule, for_all_modules


class Fp8Config(BaseModel):
    quant_method: Literal["fp8", "fbgemm_fp8"]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    activation_scale_ub: PositiveFloat | None = 1200.0  # only fbgemm_fp8 reads it
    dequantize: bool = False
    weight_block_size: Fp8Block | None = None
    ignored_layers: list[Pattern] | None = None
    modules_to_not_convert: list[Pattern] | None = None

    def scheme(self) -> QuantScheme:
        # An entry may name any run of a module's dotted parts.
        entries = [*(self.ignored_layers or ()), *(self.modules_to_not_convert or ())]
        names = "|".join(entry.removesuffix(".weight").rstrip(".") for entry in entries)
        ignored = Rule(None, (rf"(?:.*\.)?(?:{names})(?:\.|$)",) if entries else ())
        limit = self.activation_scale_ub if self.quant_method == "fbgemm_fp8" else None
        weights = Fp8Format(bool(self.weight_block_size), not self.dequantize, limit)
        return QuantScheme((ignored, for_all_modules(weights)))

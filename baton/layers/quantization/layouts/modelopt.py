"""ModelOpt's layout of NVFP4: [outputs, inputs], with two inputs in each byte."""

import torch
from torch import Tensor

from baton.layers.quantization.layouts.base import FLOATS, Expected, StoredPackedWeight


class ModelOptWeight(StoredPackedWeight):
    suffixes = ".weight_scale_2", ".weight", ".weight_scale"

    def expected(self) -> list[Expected]:
        return [
            Expected(".weight", (self.outputs, self.inputs // 2), [torch.uint8]),
            Expected(".weight_scale", (self.outputs, self.num_groups), [torch.float8_e4m3fn]),
            *(Expected(".weight_scale_2", shape, FLOATS) for shape in [(), (1,)]),
        ]

    def codes(self, rows: slice, columns: slice) -> Tensor:
        return self.unpack(self.tensors[".weight"][rows], columns)

    def scales(self, rows: slice) -> Tensor:
        return self.read(self.tensors[".weight_scale"][rows])

    def global_scale(self) -> float:
        return float(self.tensors[".weight_scale_2"])

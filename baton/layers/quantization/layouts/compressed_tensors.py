"""compressed-tensors' layouts: [outputs, inputs], with integers in int32 and FP4 in bytes."""

import torch
from torch import Tensor

from baton.checkpoint.quantization.formats import NumberType
from baton.layers.quantization.layouts.base import FLOATS, Expected, StoredPackedWeight

_CODES, _SCALES, _GLOBAL_SCALE = ".weight_packed", ".weight_scale", ".weight_global_scale"
_ZERO_POINTS, _GROUP_INDEX, _SHAPE = ".weight_zero_point", ".weight_g_idx", ".weight_shape"


class CompressedTensorsWeight(StoredPackedWeight):
    suffixes = _CODES, _SCALES, _GLOBAL_SCALE, _ZERO_POINTS, _GROUP_INDEX, _SHAPE

    def expected(self) -> list[Expected]:
        by_group, integers = (self.outputs, self.num_groups), [torch.int32, torch.int64]
        fp4_codes = Expected(_CODES, (self.outputs, self.inputs // 2), [torch.uint8])
        if self.format.number_type is NumberType.MXFP4:
            return [fp4_codes, Expected(_SCALES, by_group, [torch.uint8])]
        if self.format.number_type is NumberType.NVFP4:
            return [
                fp4_codes,
                Expected(_SCALES, by_group, [torch.float8_e4m3fn]),
                *(Expected(_GLOBAL_SCALE, shape, FLOATS) for shape in [(1,), ()]),
            ]
        is_symmetric, packed_rows = not self.format.has_zero_points, self.words(self.outputs)
        return [
            Expected(_CODES, (self.outputs, self.words(self.inputs)), [torch.int32]),
            Expected(_SCALES, by_group, FLOATS),
            Expected(_ZERO_POINTS, (packed_rows, self.num_groups), [torch.int32], is_symmetric),
            Expected(_ZERO_POINTS, by_group, [torch.int8], is_symmetric),  # in early versions
            Expected(_GROUP_INDEX, (self.inputs,), integers, not self.format.has_activation_order),
            Expected(_SHAPE, (2,), integers, is_optional=True),
        ]

    def codes(self, rows: slice, columns: slice) -> Tensor:
        return self.unpack(self.tensors[_CODES][rows], columns)

    def scales(self, rows: slice) -> Tensor:
        return self.read(self.tensors[_SCALES][rows])

    def zero_points(self, rows: slice) -> Tensor | None:
        if (stored := self.tensors.get(_ZERO_POINTS)) is None:
            return None
        if stored.dtype is torch.int8:
            middle_code = self.format.number_type.middle_code
            return (self.read(stored[rows]).short() + middle_code).byte()
        return self.unpack(stored.T, rows).T

    def global_scale(self) -> float:
        """The stored one divides the scales."""
        stored = self.tensors.get(_GLOBAL_SCALE)
        return 1.0 if stored is None else float(stored.double().reciprocal())

    def stored_group_index(self) -> Tensor | None:
        """A module that was not reordered after all has -1 throughout."""
        stored = self.tensors.get(_GROUP_INDEX)
        return None if stored is None or (stored == -1).all() else stored

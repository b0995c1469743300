"""gpt-oss's layout of MXFP4: a stack [experts, outputs, groups, 16], with two inputs in a byte.

The unquantized tensor that it stands for is [experts, inputs, outputs].
"""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from baton.layers.quantization.layouts.base import Expected, StoredPackedWeight


class GptOssWeight(StoredPackedWeight):
    """A stack of matrices, or one of them."""

    suffixes = "_blocks", "_scales"
    is_stack = True

    @classmethod
    def stem_of(cls, name: str) -> str | None:
        return super().stem_of(name) if name.endswith("_proj_blocks") else None

    def expected(self) -> list[Expected]:
        """Those of one matrix."""
        by_group = self.outputs, self.num_groups
        return [
            Expected("_blocks", (*by_group, self.group_size // 2), [torch.uint8]),
            Expected("_scales", by_group, [torch.uint8]),
        ]

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        self.check_dimensions(self.stem, self.format, shape)
        count, inputs, outputs = shape
        sized = replace(self, outputs=outputs, inputs=inputs)
        sized.check_tensors(
            [each._replace(shape=(count, *each.shape)) for each in sized.expected()]
        )
        return sized

    def matrix(self, index: int, rows: slice) -> Self:
        tensors = {suffix: stack[index, rows] for suffix, stack in self.tensors.items()}
        return replace(self, tensors=tensors, outputs=len(tensors["_scales"]))

    def codes(self, rows: slice, columns: slice) -> Tensor:
        return self.unpack(self.tensors["_blocks"][rows].flatten(1), columns)

    def scales(self, rows: slice) -> Tensor:
        return self.read(self.tensors["_scales"][rows])

    def dequantize(self, rows: slice) -> Tensor:
        """The rows of a stack are its matrices."""
        whole = slice(0, self.outputs)
        matrices = (self.matrix(index, whole) for index in range(rows.start, rows.stop))
        return torch.stack([StoredPackedWeight.dequantize(each, whole).T for each in matrices])

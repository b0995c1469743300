"""AutoAWQ's GEMM layout: [inputs, outputs], with eight outputs in each int32."""

import torch
from torch import Tensor

from baton.core.units import ceil_div
from baton.layers.quantization.layouts.base import FLOATS, Expected, StoredPackedWeight


class AwqWeight(StoredPackedWeight):
    suffixes = ".qweight", ".qzeros", ".scales"

    def expected(self) -> list[Expected]:
        return [
            Expected(".qweight", (self.inputs, self.words(self.outputs)), [torch.int32]),
            Expected(".qzeros", (self.num_groups, self.words(self.outputs)), [torch.int32]),
            Expected(".scales", (self.num_groups, self.outputs), FLOATS),
        ]

    def codes(self, rows: slice, columns: slice) -> Tensor:
        return self._unpack_outputs(self.tensors[".qweight"][columns], rows).T

    def scales(self, rows: slice) -> Tensor:
        return self.read(self.tensors[".scales"][:, rows].T)

    def zero_points(self, rows: slice) -> Tensor:
        return self._unpack_outputs(self.tensors[".qzeros"], rows).T

    def _unpack_outputs(self, words: Tensor, rows: slice) -> Tensor:
        """The low half of a word has the even ones of its outputs, and the high half the odd."""
        start = rows.start // 8 * 8
        stored = self.unpack(words, slice(start, ceil_div(rows.stop, 8) * 8))
        codes: Tensor = stored.unflatten(1, (-1, 2, 4)).mT.flatten(1)
        return codes[:, rows.start - start : rows.stop - start]

"""GPTQ's layout: [inputs, outputs], with neighbouring inputs in each int32."""

import torch
from torch import Tensor

from baton.checkpoint.quantization.formats import Layout
from baton.layers.quantization.layouts.base import FLOATS, Expected, StoredPackedWeight

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}  # by bits


class GptqWeight(StoredPackedWeight):
    suffixes = ".qweight", ".qzeros", ".scales", ".g_idx"

    def expected(self) -> list[Expected]:
        has_order, integers = self.format.has_activation_order, [torch.int32, torch.int64]
        return [
            Expected(".qweight", (self.words(self.inputs), self.outputs), [torch.int32]),
            Expected(".qzeros", (self.num_groups, self.words(self.outputs)), [torch.int32]),
            Expected(".scales", (self.num_groups, self.outputs), FLOATS),
            Expected(".g_idx", (self.inputs,), integers, is_optional=not has_order),
        ]

    def codes(self, rows: slice, columns: slice) -> Tensor:
        return self.unpack(self.tensors[".qweight"].T[rows], columns)

    def scales(self, rows: slice) -> Tensor:
        return self.read(self.tensors[".scales"][:, rows].T)

    def zero_points(self, rows: slice) -> Tensor:
        words = self.tensors[".qzeros"]
        if self.format.layout is Layout.GPTQ:
            # GPTQModel subtracts the ones from whole words, so a zero point of 0 has borrowed from
            # its neighbour. Adding them to whole words carries that back.
            words = words + _ONE_IN_EACH_CODE[self.format.number_type.bits]
        return self.unpack(words, rows).T

    def stored_group_index(self) -> Tensor | None:
        return self.tensors.get(".g_idx")

"""The operands of an FP8 matrix multiplication: e4m3 values with their scales."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
FP8_MAX = 448.0  # the largest e4m3
MIN_SCALE = 2.0**-100  # a row of zeros gets this scale, so that nothing divides by zero


class Fp8Weight(NamedTuple):
    """A weight matrix, or a stack of them, with a scale for each group of inputs in each row.

    An element's value is e4m3 * scale.
    """

    data: Tensor  # [..., outputs, inputs]
    scales: Tensor  # [..., groups, outputs] float32
    group_size: int  # inputs that share a scale: all of them, or a power of two from 32 up
    quantize_activations: bool = True  # on a GPU; False is weight-only quantization

    def of_expert(self, expert: int) -> "Fp8Weight":
        return self._replace(data=self.data[expert], scales=self.scales[expert])


@dataclass(frozen=True, slots=True)
class Fp8Activations:
    """A layer's input in e4m3, with a scale for each token.

    Scales are powers of two, so a rank that has only part of a token rounds it like the whole.
    """

    data: Tensor  # [tokens, inputs]
    scales: Tensor  # [tokens, 1] float32
    dtype: torch.dtype  # before quantization, and so that of the layer's output

    def __len__(self) -> int:
        return len(self.data)


Activations = Tensor | Fp8Activations

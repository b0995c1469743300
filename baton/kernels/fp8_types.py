"""What a product takes besides plain tensors: weights and inputs in scaled e4m3."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


class Fp8Weight(NamedTuple):
    """Each row has a scale for each group of inputs. A byte stands for e4m3 * scale."""

    data: Tensor  # [..., outputs, inputs]
    scales: Tensor  # [..., groups, outputs] float32
    width: int  # the inputs in a group: all, or else a power of two from 32 on
    rounds_inputs: bool = True  # whether a GPU rounds the inputs to e4m3 too

    def of_expert(self, expert: int) -> "Fp8Weight":
        return self._replace(data=self.data[expert], scales=self.scales[expert])


@dataclass(frozen=True, slots=True)
class Fp8Activations:
    """Scales are powers of two, so a rank that has part of a token rounds it like the whole."""

    data: Tensor  # [tokens, inputs]
    scales: Tensor  # [tokens, 1] float32
    dtype: torch.dtype  # that they had

    def __len__(self) -> int:
        return len(self.data)


Activations = Tensor | Fp8Activations

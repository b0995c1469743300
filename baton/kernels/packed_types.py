"""Describes weights whose elements are codes of 4 or 8 bits, with scales for groups of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core.units import ceil_div

BLOCK_COLUMNS = 128  # a stored row is a whole number of these, and no stored group is larger
BLOCK_ROWS = 16  # likewise, for the rows of a matrix
MIN_GROUP_SIZE = 16  # every group size is a multiple of it


class CodeType(Enum):
    """What a code means. An element is its code's value times its scales."""

    INT4 = "int4"  # code - zero point, which is 8 unless the weight has its own
    INT8 = "int8"  # likewise, with 128
    FP4 = "fp4"  # E2M1: a sign bit, then an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6

    @property
    def bits(self) -> int:
        return 8 if self is CodeType.INT8 else 4


class TensorLayout(NamedTuple):
    """A tensor to allocate."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None is the model's


@dataclass(frozen=True)
class PackedSpec:
    """The format and the shape of one rank's share of a matrix [outputs, inputs].

    The stored matrix has *columns*: the inputs, padded so that every stored group is whole, and
    with activation order sorted by group. A stored group lies within one group of the checkpoint.
    """

    code_type: CodeType
    group_size: int | None  # a multiple of MIN_GROUP_SIZE; None for one scale in each row
    outputs: int
    inputs: range  # of the whole matrix. It may begin and end inside a group
    full_inputs: int
    has_zero_points: bool = False
    has_activation_order: bool = False  # each input names its group, and groups are not runs

    @cached_property
    def stored_group_size(self) -> int:
        if self._has_uneven_groups:
            return MIN_GROUP_SIZE
        return gcd(self.group_size or BLOCK_COLUMNS, BLOCK_COLUMNS)

    @cached_property
    def first_column(self) -> int:
        """The column of the first input. It is 0 with activation order."""
        if self.has_activation_order or not self.group_size:
            return 0
        return self.inputs.start % self.stored_group_size

    @cached_property
    def columns(self) -> int:
        used = self.first_column + len(self.inputs)
        if self._has_uneven_groups:
            groups = ceil_div(self.full_inputs, self.group_size or self.full_inputs)
            used += groups * (MIN_GROUP_SIZE - 1)
        return ceil_div(used, BLOCK_COLUMNS) * BLOCK_COLUMNS

    @cached_property
    def rows(self) -> int:
        return ceil_div(self.outputs, BLOCK_ROWS) * BLOCK_ROWS

    def tensor_layouts(self, *stack: int) -> dict[str, TensorLayout]:
        """Returns the tensors of a `PackedWeight` by its fields' names. `stack` counts experts."""
        groups, rows = self.columns // self.stored_group_size, (*stack, self.rows)
        words = self.columns * self.code_type.bits // 32
        layouts = {"codes": TensorLayout((*rows, words), torch.int32)}
        if self.code_type is CodeType.FP4:
            layouts["scales"] = TensorLayout((*rows, ceil_div(groups, 4) * 4), torch.uint8)
            layouts["row_scales"] = TensorLayout(rows, torch.float32)
        else:
            entries = 2 * groups if self.has_zero_points else ceil_div(groups, 2) * 2
            layouts["scales"] = TensorLayout((*rows, entries), None)
        if self.has_activation_order:
            layouts["order"] = TensorLayout((*stack, self.columns), torch.int32)
        return layouts

    @property
    def _has_uneven_groups(self) -> bool:
        return self.has_activation_order and len(self.inputs) < self.full_inputs


class PackedWeight(NamedTuple):
    """A matrix, or a stack of them. Only `baton.kernels` knows what is where in its tensors."""

    spec: PackedSpec
    has_gpu_layout: bool  # how `codes` and `scales` are arranged
    codes: Tensor
    # For integers, each stored group's scale, followed by its zero point if the weight has them.
    # For FP4, a byte that stands for (1 + byte % 8 / 8) * 2 ** (byte // 8 - 29).
    scales: Tensor
    row_scales: Tensor | None = None  # for FP4
    order: Tensor | None = None  # the input in each column, or -1 for padding

    @classmethod
    def of(cls, spec: PackedSpec, tensors: Mapping[str, Tensor]) -> "PackedWeight":
        """Wraps tensors that were allocated as `spec.tensor_layouts` says."""
        return cls(spec, tensors["codes"].is_cuda, **tensors)

    def of_expert(self, expert: int) -> "PackedWeight":
        return self._replace(
            codes=self.codes[expert],
            scales=self.scales[expert],
            row_scales=None if self.row_scales is None else self.row_scales[expert],
            order=None if self.order is None else self.order[expert],
        )


class PlainRows(NamedTuple):
    """Some rows of a quantized matrix, unpacked. They may be on any device."""

    codes: Tensor  # [rows, this rank's inputs] uint8, one unsigned code in each
    # [rows, groups of the whole matrix] in any float type. Those of FP4 have at most four
    # significant bits, as E8M0 and E4M3 do.
    scales: Tensor
    zero_points: Tensor | None = None  # in the shape of `scales`, from 0 to 2 ** bits
    global_scale: float = 1.0  # multiplies every scale
    # With activation order, the group of each of this rank's inputs. All rows of a matrix have one
    # order, so the caller must check that merged projections agree.
    groups: Tensor | None = None

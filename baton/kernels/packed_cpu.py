"""The layout of a `PackedWeight` on a CPU, and the calls of its kernels in csrc/.

Codes and scales are [blocks of 16 rows, the elements of a row, 16], so that each row has a lane of
a vector. A word holds the codes of adjacent columns, from its lowest bits up.
"""

import torch
from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.layer_options import ExpertOptions
from baton.kernels.metadata import TopK
from baton.kernels.packed_types import BLOCK_ROWS, CodeType, PackedWeight

# Where csrc/ has no GEMM that is as fast as torch's, a matrix is dequantized for more tokens than
# these. They must cover the batches of CPU graphs, which would keep every such matrix alive.
_MAX_NATIVE_TOKENS = {"baseline": 16, "avx512": 128, "avx512_bf16": 128}


def write(weight: PackedWeight, rows: slice, codes: Tensor, scales: Tensor) -> None:
    """Stores the rows' codes [rows, columns], and their part of `weight.scales`."""
    if weight.spec.code_type is not CodeType.INT8:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    row = torch.arange(rows.start, rows.stop)
    for target, values in (weight.codes, codes.view(torch.int32)), (weight.scales, scales):
        _by_row(target)[row // BLOCK_ROWS, row % BLOCK_ROWS] = values


def read(weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Returns what `write` was given, for all outputs."""
    words, scales = (
        _by_row(each).flatten(0, 1)[: weight.spec.outputs] for each in (weight.codes, weight.scales)
    )
    codes = words.contiguous().view(torch.uint8)
    if weight.spec.code_type is not CodeType.INT8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes, scales


def prefers_native(x: Tensor) -> bool:
    """Returns whether `x` should be multiplied with the codes, and not with dequantized values."""
    instruction_set = _native.instruction_set()
    if instruction_set == "avx2":
        return True
    if instruction_set == "avx512_bf16" and x.dtype is torch.bfloat16 and not _native.has_amx():
        return True
    return len(x) <= _MAX_NATIVE_TOKENS[instruction_set]


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), weight.spec.outputs)
    _native.packed_linear(buffer(out), buffer(x), _to_native(weight), optional_buffer(bias))
    return out


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    out = torch.empty(weight.spec.outputs, len(weight.spec.inputs), dtype=dtype)
    _native.packed_dequantize(buffer(out), _to_native(weight))
    return out


def fused_moe(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    topk: TopK,
    shared: Tensor | None,
    options: ExpertOptions,
) -> Tensor:
    out = torch.empty_like(x)
    _native.packed_experts(
        buffer(out),
        buffer(x),
        _to_native(gate_up),
        _to_native(down),
        buffer(topk.ids),
        buffer(topk.weights),
        optional_buffer(shared),
        optional_buffer(options.gate_up_bias),
        optional_buffer(options.down_bias),
        *options.activation,
    )
    return out


def _to_native(weight: PackedWeight) -> _native.PackedWeight:
    assert not weight.has_gpu_layout
    spec = weight.spec
    return _native.PackedWeight(
        buffer(weight.codes),
        buffer(weight.scales),
        optional_buffer(weight.row_scales),
        optional_buffer(weight.order),
        spec.code_type.bits,
        spec.stored_group_size,
        spec.has_zero_points,
        spec.first_column,
        spec.outputs,
        len(spec.inputs),
    )


def _by_row(tensor: Tensor) -> Tensor:
    """Returns a view [blocks, rows of a block, the elements of a row]."""
    return tensor.view(-1, tensor.shape[-1], BLOCK_ROWS).mT

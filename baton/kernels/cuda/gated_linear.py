"""The kernel of `baton.kernels.gated_linear`: a matrix product whose last act is the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# As fast on an H100 as cuBLAS's product alone. It takes 180 KB of shared memory.
_TOKENS, _OUTPUTS, _INPUTS = 128, 128, 64
_WARPS, _STAGES = 8, 3
_BAND = 16  # tiles of tokens that take the weights in turn, while those are in L2
_FEWEST_TOKENS = 1025  # with fewer, too many multiprocessors idle in the last round of tiles


@triton.jit(do_not_specialize=["tokens"])
def _gated_linear(
    out: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,  # [2, outputs, inputs]
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,  # of tiles
    INPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    rows = tl.cdiv(tokens, M)
    for tile in tl.range(tl.program_id(0), rows * COLUMNS, tl.num_programs(0), flatten=True):
        top, in_band = tile // (BAND * COLUMNS) * BAND, tile % (BAND * COLUMNS)
        height = tl.minimum(rows - top, BAND)
        token, output = (top + in_band % height) * M, in_band // height * N
        both = tl.zeros([M, 2 * N], tl.float32)
        for k in range(0, INPUTS, K):
            both = tl.dot(x.load([token, k]), weight.load([0, output, k]).reshape(2 * N, K).T, both)
        gate, up = both.reshape(M, 2, N).permute(0, 2, 1).split()
        out.store([token, output], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def pays(x: Tensor, weight: Tensor) -> bool:
    return (
        len(x) >= _FEWEST_TOKENS
        and x.element_size() == 2
        and len(weight) % 16 == x.shape[1] % 8 == 0  # rows begin at multiples of 16 bytes
        and torch.cuda.get_device_properties(x.device).major == 9
    )


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(weight) // 2
    out = x.new_empty(tokens, outputs)
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    _gated_linear[programs,](
        TensorDescriptor.from_tensor(out, [_TOKENS, _OUTPUTS]),
        TensorDescriptor.from_tensor(x, [_TOKENS, _INPUTS]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _OUTPUTS, _INPUTS]),
        tokens,
        triton.cdiv(outputs, _OUTPUTS),
        inputs,
        _TOKENS,
        _OUTPUTS,
        _INPUTS,
        _BAND,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return out

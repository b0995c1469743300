"""The gate of a SwiGLU feed-forward layer."""

from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer


def silu_mul(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * size] -> [tokens, size]"""
    if gate_up.is_cuda:
        from baton.kernels.cuda import activation

        return activation.silu_mul(gate_up)
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _native.silu_mul(buffer(out), buffer(gate_up))
    return out

"""The activation of a SwiGLU feed-forward layer."""

from torch import Tensor
from torch.nn.functional import silu

from baton import _native
from baton.kernels.buffers import buffer
from baton.kernels.reference import upcast, uses_reference


def silu_mul(gate_up: Tensor) -> Tensor:
    """Returns silu(gate) * up. [tokens, 2 * size] -> [tokens, size]"""
    if uses_reference():
        return silu_mul_reference(gate_up)
    if gate_up.is_cuda:
        from baton.kernels.cuda import activation

        return activation.silu_mul(gate_up)
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _native.silu_mul(buffer(out), buffer(gate_up))
    return out


def silu_mul_reference(gate_up: Tensor) -> Tensor:
    gate, up = upcast(gate_up).chunk(2, -1)
    return (silu(gate) * up).to(gate_up.dtype)

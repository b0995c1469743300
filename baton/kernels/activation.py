"""The gate of a SwiGLU feed-forward layer."""

from torch import Tensor
from torch.nn.functional import silu


def silu_mul(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * size] -> [tokens, size]"""
    if gate_up.is_cuda:
        from baton.kernels.cuda import activation

        return activation.silu_mul(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate).mul_(up)

"""The activations of feed-forward layers, and the gates on a block's output."""

from torch import Tensor

from baton import _native
from baton.kernels.buffers import buffer
from baton.kernels.layer_options import SILU, GateActivation
from baton.kernels.reference import upcast, uses_reference


def act_and_mul(gate_up: Tensor, activation: GateActivation = SILU) -> Tensor:
    """Returns activation(gate) * up. [tokens, 2 * size] -> [tokens, size]"""
    if uses_reference():
        return act_and_mul_reference(gate_up, activation)
    if gate_up.is_cuda:
        from baton.kernels.cuda import activation as kernel

        return kernel.act_and_mul(gate_up, activation)
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _native.act_and_mul(buffer(out), buffer(gate_up), *activation)
    return out


def act_and_mul_reference(gate_up: Tensor, activation: GateActivation = SILU) -> Tensor:
    gate, up = upcast(gate_up).chunk(2, -1)
    alpha, beta, up_offset, limit = activation
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    gated = gate * (gate * (alpha + beta * gate * gate)).sigmoid() * (up + up_offset)
    return gated.to(gate_up.dtype)


def squared_relu(x: Tensor) -> Tensor:
    """Replaces a contiguous x with max(x, 0) ** 2, in place."""
    if uses_reference():
        return squared_relu_reference(x)
    if x.is_cuda:
        from baton.kernels.cuda import activation as kernel

        return kernel.squared_relu(x)
    _native.squared_relu(buffer(x))
    return x


def squared_relu_reference(x: Tensor) -> Tensor:
    return x.relu_().square_()


def mul_sigmoid(x: Tensor, gate: Tensor) -> Tensor:
    """Multiplies a contiguous x by sigmoid(gate), in place.

    x: [tokens, size]
    gate: [tokens, size or 1], whose tokens need not be adjacent
    """
    if uses_reference():
        return mul_sigmoid_reference(x, gate)
    if x.is_cuda:
        from baton.kernels.cuda import activation as kernel

        return kernel.mul_sigmoid(x, gate)
    _native.mul_sigmoid(buffer(x), buffer(gate))
    return x


def mul_sigmoid_reference(x: Tensor, gate: Tensor) -> Tensor:
    return x.mul_(upcast(gate).sigmoid())

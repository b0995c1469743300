"""Each `GateActivation`, with its formula in plain torch."""

from torch.nn.functional import gelu, silu

from baton.kernels.layer_options import GELU_TANH, SILU, GateActivation


def _clamped(gate, up):
    gate = gate.clamp(max=0.8)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.8, 0.8) + 1)


CLAMPED = GateActivation(alpha=1.702, up_offset=1.0, limit=0.8)
FORMULAS = {
    SILU: lambda gate, up: silu(gate) * up,
    GELU_TANH: lambda gate, up: gelu(gate, approximate="tanh") * up,
    CLAMPED: _clamped,
}

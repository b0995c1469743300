"""The arguments of a recurrent layer's scan, and how one head lays out its state and its log.

All three rules keep a matrix S [key_dim, value_dim] for each head. For each token they compute

    S = exp(g) * S        g <= 0 is the log of the decay, for the head or for each row
    S = S + outer(k, u)
    output = q @ S

where q, k and v have passed a short causal convolution and SiLU, and g = -exp(A_log) * step with
step = softplus(decay + dt_bias). The rules differ in the update u:

    delta rules (gated delta rule, KDA)   u = sigmoid(beta) * (v - k @ S), with q and k normalized
    Mamba-2 (q is C, k is B, v is x)      u = step * v, and D * v is added to the output

A head keeps its own copy of the q and k that it shares with others. So ranks can divide heads at
any point, and no two programs of a kernel write the same bytes.

    state   S in float32, and then the convolution's last inputs [conv_width - 1, q | k | v]
    log     the convolution's inputs [slots, q | k | v], k [slots, key_dim], u [slots, value_dim],
            and g [slots, decay_dim] in float32

Whatever is not said to be in float32 has the model's dtype. Each of the two is one run of
bytes, which goes on from block to block.
"""

from typing import NamedTuple

from torch import Tensor

from baton.core.kv import StateSpec
from baton.core.units import ceil_div

L2_NORM_EPS = 1e-6  # of the delta rules' queries and keys
MAX_STATE_DIM = 256
_ROW_BYTES = 64  # a head has a multiple of this in each block


class ScanShape(NamedTuple):
    """The sizes and the rule of a layer's scan on one rank."""

    heads: int
    key_heads: int  # of queries and keys
    key_dim: int
    value_dim: int
    conv_width: int
    heads_per_key: int
    first_head: int = 0  # how many heads of its first key head are on earlier ranks
    is_delta: bool = True  # a delta rule, and not Mamba-2
    decay_dim: int = 1  # `key_dim` if each row of the state has its own decay
    min_step: float = 0.0
    max_step: float = 3e38

    @property
    def channels(self) -> int:
        """The size of one head's q, k and v."""
        return 2 * self.key_dim + self.value_dim

    def state_spec(self, element_bytes: int) -> StateSpec:
        window_bytes = (self.conv_width - 1) * self.channels * element_bytes
        rows = ceil_div(4 * self.key_dim * self.value_dim + window_bytes, _ROW_BYTES)
        logged = self.channels + self.key_dim + self.value_dim
        log_token_bytes = logged * element_bytes + 4 * self.decay_dim
        return StateSpec(self.heads, rows, _ROW_BYTES, log_token_bytes)


class ScanInputs(NamedTuple):
    """A batch's projections, each [tokens, size]. They may be columns of one tensor."""

    queries: Tensor  # key_heads * key_dim
    keys: Tensor  # key_heads * key_dim
    values: Tensor  # heads * value_dim
    decay: Tensor  # heads * decay_dim
    beta: Tensor | None  # heads; only for the delta rules
    gate: Tensor  # heads * value_dim; of the norm


class ScanWeights(NamedTuple):
    """A layer's weights for this rank's heads."""

    conv: Tensor  # [conv_width, all queries | all keys | all values]
    conv_bias: Tensor | None
    a_log: Tensor  # [heads] float32
    dt_bias: Tensor  # [heads * decay_dim] float32
    skip: Tensor | None  # [heads] float32: Mamba-2's D


class GatedNorm(NamedTuple):
    """An RMS norm over each run of `size` outputs, and a gate."""

    weight: Tensor  # [size], or one for every output
    eps: float
    size: int
    gates_first: bool = False  # norm(x * activation(gate)), and not norm(x) * activation(gate)
    uses_sigmoid: bool = False  # otherwise the activation is SiLU

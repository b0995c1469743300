"""The C++ kernels and socket loops in csrc/, which run without the GIL."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
_Buffer = object  # the DLPack capsule of a contiguous tensor
_Strided = object  # that of a tensor whose first axis may have any stride
_Ints = NDArray[np.int32]

LINEAR_INPUT_MULTIPLE: int
LINEAR_OUTPUT_MULTIPLE: int

def instruction_sets() -> list[str]:
    """Returns the instruction sets that this processor can run the kernels on, the best last."""

def instruction_set() -> str:
    """Returns the one in use. It is the best, unless another was selected."""

def select_instruction_set(name: str, /) -> None:
    """Runs the whole process's kernels on another one, so that tests can reach each."""

def has_amx() -> bool: ...
def linear(out: _Buffer, x: _Buffer, weight: _Buffer, bias: _Buffer | None, /) -> None: ...
def fp8_linear(
    out: _Buffer,
    x: _Buffer,
    data: _Buffer,
    scales: _Buffer,
    group_size: int,
    bias: _Buffer | None,
    /,
) -> None: ...
def dequantize(out: _Buffer, data: _Buffer, scales: _Buffer, group_size: int, /) -> None: ...
def packed_linear(
    out: _Buffer, x: _Buffer, weight: PackedWeight, bias: _Buffer | None, /
) -> None: ...
def packed_dequantize(out: _Buffer, weight: PackedWeight, /) -> None: ...
def packed_experts(
    out: _Buffer,
    x: _Buffer,
    gate_up: PackedWeight,
    down: PackedWeight,
    ids: _Buffer,
    weights: _Buffer,
    shared: _Buffer | None,
    gate_up_bias: _Buffer | None,
    down_bias: _Buffer | None,
    alpha: float,
    beta: float,
    up_offset: float,
    limit: float,
    /,
) -> None: ...
def select_experts(
    ids: _Buffer,
    weights: _Buffer,
    logits: _Buffer,
    correction_bias: _Buffer | None,
    query_start_loc: _Buffer,
    top_k: int,
    use_sigmoid: bool,
    renormalize: bool,
    min_weight_sum: float,
    scaling_factor: float,
    num_groups: int,
    topk_groups: int,
    /,
) -> None: ...
def add_lora(
    out: _Buffer,
    x: _Buffer,
    token_slots: _Buffer,
    weights: _Buffer,
    table: _Buffer,
    first_entry: int,
    output_sizes: Sequence[int],
    /,
) -> None: ...
def add_rms_norm(
    out: _Buffer,
    residual: _Buffer,
    update: _Buffer | None,
    update_weight: _Buffer | None,
    multiplier: float,
    sum_scale: _Buffer | None,
    weight: _Buffer,
    eps: float,
    offset: float,
    /,
) -> None: ...
def act_and_mul(
    out: _Buffer, gate_up: _Buffer, alpha: float, beta: float, up_offset: float, limit: float, /
) -> None: ...
def squared_relu(x: _Buffer, /) -> None: ...
def mul_sigmoid(x: _Buffer, gate: _Strided, /) -> None: ...
def rotate_and_store(
    queries: _Strided,
    keys: _Strided | None,
    values: _Strided | None,
    cache: _Strided,
    positions: _Buffer,
    slots: _Buffer,
    cos_sin: _Buffer | None,
    interleaved: bool,
    query_weight: _Buffer | None,
    key_weight: _Buffer | None,
    eps: float,
    weight_offset: float,
    norms_values: bool,
    /,
) -> None: ...
def paged_attention(
    out: _Buffer,
    queries: _Strided,
    cache: _Strided,
    block_tables: _Buffer,
    rows: _Buffer,
    starts: _Buffer,
    lengths: _Buffer,
    scale: float,
    window: int,  # or 0
    softcap: float,  # or 0
    sinks: _Buffer | None,
    /,
) -> None: ...
def scan(
    out: _Buffer,
    queries: _Strided,
    keys: _Strided,
    values: _Strided,
    decay: _Strided,
    beta: _Strided | None,
    conv: _Buffer,
    conv_bias: _Buffer | None,
    a_log: _Buffer,
    dt_bias: _Buffer,
    skip: _Buffer | None,
    cache: _Strided,
    block_tables: _Buffer,
    rows: _Buffer,
    starts: _Buffer,
    lengths: _Buffer,
    borders: _Buffer,
    state_blocks: int,
    log_blocks: int,
    log_tokens: int,
    key_dim: int,
    heads_per_key: int,
    first_head: int,
    min_step: float,
    max_step: float,
    /,
) -> None: ...
def gated_norm(
    x: _Buffer,  # in place
    gate: _Strided,
    weight: _Buffer,
    eps: float,
    size: int,
    gates_first: bool,
    uses_sigmoid: bool,
    /,
) -> None: ...
def copy_blocks(
    source: NDArray[np.uint8],
    target: NDArray[np.uint8],
    sources: _Ints,
    targets: _Ints,
) -> None: ...
def sample(
    logits: _Buffer,
    temperature: NDArray[np.float32],
    top_p: NDArray[np.float32],
    top_k: _Ints,
    keys: _Ints,
) -> _Ints: ...
def send_rows(socket: int, rows: NDArray[np.uint8], blocks: _Ints, timeout_s: float, /) -> None: ...
def receive_rows(
    socket: int, rows: NDArray[np.uint8], blocks: _Ints, timeout_s: float, /
) -> None: ...

class PackedWeight:
    """The tensors of a packed matrix, or of a stack of them, checked against each other."""

    def __init__(
        self,
        codes: _Buffer,
        scales: _Buffer,
        row_scales: _Buffer | None,  # FP4 has them, and integers do not
        order: _Buffer | None,
        bits: int,
        group_size: int,
        has_zero_points: bool,
        first_column: int,
        outputs: int,
        inputs: int,
        /,
    ) -> None: ...

class Tape:
    """Records the kernel calls that a function makes, to replay them on the same memory."""

    def record(self, work: Callable[[], _T], /) -> _T: ...
    def replay(self) -> None: ...

class Gate:
    """Writes blocks from a socket into a pool, but only while their grant is in force."""

    def allow(self, grant: int, blocks: _Ints, /) -> None: ...
    def forbid(self, grant: int, /) -> None: ...
    def in_force(self, grants: NDArray[np.uint64], blocks: _Ints, /) -> NDArray[np.bool_]: ...
    def receive(
        self,
        socket: int,
        rows: NDArray[np.uint8],
        grants: NDArray[np.uint64],
        blocks: _Ints,
        timeout_s: float,
        /,
    ) -> None: ...

from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[Any]  # float32, float16, or bfloat16 as int16
_Ints = NDArray[np.int32]

LINEAR_INPUT_MULTIPLE: int
LINEAR_OUTPUT_MULTIPLE: int

def has_wide_vectors() -> bool: ...
def linear(out: _Floats, x: _Floats, weight: _Floats, bias: _Floats | None, /) -> None: ...
def add_rms_norm(
    out: _Floats, residual: _Floats, update: _Floats | None, weight: _Floats, eps: float, /
) -> None: ...
def silu_mul(out: _Floats, gate_up: _Floats, /) -> None: ...
def rotate_and_store(
    qkv: _Floats,
    cos_sin: NDArray[np.float32],
    cache: _Floats,
    positions: _Ints,
    slots: _Ints,
    query_weight: _Floats | None,
    key_weight: _Floats | None,
    eps: float,
    /,
) -> None: ...
def paged_attention(
    out: _Floats,
    qkv: _Floats,
    cache: _Floats,
    block_tables: _Ints,
    rows: _Ints,
    starts: _Ints,
    lengths: _Ints,
    /,
) -> None: ...
def copy_blocks(
    source: NDArray[np.uint8],
    target: NDArray[np.uint8],
    sources: _Ints,
    targets: _Ints,
) -> None: ...
def sample(
    logits: NDArray[np.float32],
    temperature: NDArray[np.float32],
    top_p: NDArray[np.float32],
    top_k: _Ints,
    keys: _Ints,
) -> _Ints: ...
def send_rows(socket: int, rows: NDArray[np.uint8], blocks: _Ints, timeout_s: float, /) -> None: ...
def receive_rows(
    socket: int, rows: NDArray[np.uint8], blocks: _Ints, timeout_s: float, /
) -> None: ...

class Gate:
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

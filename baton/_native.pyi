from typing import Any

import numpy as np
from numpy.typing import NDArray

def paged_attention(
    out: NDArray[np.float32],
    queries: NDArray[np.float32],
    cache: NDArray[Any],
    block_tables: NDArray[np.int32],
    rows: NDArray[np.int32],
    starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
) -> None: ...
def copy_blocks(
    source: NDArray[np.uint8],
    target: NDArray[np.uint8],
    sources: NDArray[np.int32],
    targets: NDArray[np.int32],
) -> None: ...
def sample(
    logits: NDArray[np.float32],
    temperature: NDArray[np.float32],
    top_p: NDArray[np.float32],
    top_k: NDArray[np.int32],
    keys: NDArray[np.int32],
) -> NDArray[np.int32]: ...
def send_rows(
    socket: int, rows: NDArray[np.uint8], blocks: NDArray[np.int32], timeout_s: float, /
) -> None: ...
def receive_rows(
    socket: int, rows: NDArray[np.uint8], blocks: NDArray[np.int32], timeout_s: float, /
) -> None: ...

class Gate:
    def allow(self, grant: int, blocks: NDArray[np.int32], /) -> None: ...
    def forbid(self, grant: int, /) -> None: ...
    def in_force(
        self, grants: NDArray[np.uint64], blocks: NDArray[np.int32], /
    ) -> NDArray[np.bool_]: ...
    def receive(
        self,
        socket: int,
        rows: NDArray[np.uint8],
        grants: NDArray[np.uint64],
        blocks: NDArray[np.int32],
        timeout_s: float,
        /,
    ) -> None: ...

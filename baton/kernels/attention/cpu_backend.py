"""The attention back end for CPUs, whose kernels are in csrc/."""

from torch import Tensor

from baton import _native
from baton.kernels.attention.torch_backend import TorchBackend
from baton.kernels.buffers import buffer, optional_buffer
from baton.kernels.metadata import AttentionMetadata, QKNorm


class CpuBackend(TorchBackend):
    """Runs grouped-query attention in C++, reading the blocks in place. MLA stays in torch."""

    def write_kv(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        batch: AttentionMetadata,
        qk_norm: QKNorm | None,
        interleaved: bool,
    ) -> None:
        query_weight, key_weight, eps = qk_norm or (None, None, 0.0)
        _native.rotate_and_store(
            buffer(qkv),
            buffer(cos_sin),
            buffer(cache),
            buffer(batch.positions),
            buffer(batch.slot_mapping),
            optional_buffer(query_weight),
            optional_buffer(key_weight),
            eps,
            interleaved,
        )

    def attend(self, qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * cache.shape[1], qkv.shape[2])
        spans = batch.block_tables, batch.rows, batch.query_start_loc, batch.seq_lens
        _native.paged_attention(*map(buffer, (out, qkv, cache, *spans)))
        return out

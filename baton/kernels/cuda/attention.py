"""Gives each span of a batch to the attention kernel that is fastest for it."""

from torch import Tensor

from baton.kernels.batch import PagedBatch
from baton.kernels.cuda.chunk_attention import attend_chunks
from baton.kernels.cuda.decode_attention import attend_singles
from baton.kernels.cuda.softmax_tile import shape_of


def paged_attention(qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
    shape = shape_of(qkv, cache, batch.block_tables)
    out = qkv.new_empty(len(qkv), shape.heads, shape.dim)
    if batch.singles:
        attend_singles(out, qkv, cache, batch, shape)
    if batch.chunks:
        attend_chunks(out, qkv, cache, batch, shape, range(len(batch.chunks)))
    return out

"""Sends each span of a batch to the attention kernel that is fastest for it."""

from functools import partial

from torch import Tensor

from baton.kernels.cuda.decode_attention import decode_attention
from baton.kernels.cuda.online_softmax import attention_shape
from baton.kernels.cuda.prefill_attention import prefill_attention
from baton.kernels.cuda.span_dispatch import run_spans
from baton.kernels.metadata import AttentionMetadata, AttentionOptions


def paged_attention(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    """Implements `AttentionBackend.attend`."""
    shape = attention_shape(queries, cache, options)
    out = queries.new_empty(len(queries), shape.heads, shape.value_dim)
    work = out, queries, cache, batch, shape, sinks
    run_spans(queries, batch, partial(decode_attention, *work), partial(prefill_attention, *work))
    return out

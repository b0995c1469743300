"""Sends each span of a batch to the attention kernel that is fastest for it."""

import functools

import torch
from torch import Tensor

from baton.kernels.cuda.decode_attention import decode_attention
from baton.kernels.cuda.online_softmax import attention_shape
from baton.kernels.cuda.prefill_attention import prefill_attention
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
    has_chunks = len(queries) > batch.short_span_len if batch.chunks is None else bool(batch.chunks)
    if has_chunks and batch.max_short_spans and _is_capturing(queries):
        # Decodes wait for memory and chunks for arithmetic, so a graph runs the two side by side.
        main, side = torch.cuda.current_stream(), _side_stream(queries.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            prefill_attention(*work)
        decode_attention(*work)
        main.wait_stream(side)
        return out
    if batch.max_short_spans:
        decode_attention(*work)
    if has_chunks:
        prefill_attention(*work)
    return out


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

"""Launches a layer's kernels for a batch's short spans and those for its chunks."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.metadata import AttentionMetadata


def has_chunks(tokens: Tensor, batch: AttentionMetadata) -> bool:
    """Returns whether the batch may have a chunk. `tokens` has a row for each of its tokens."""
    return len(tokens) > batch.short_span_len if batch.chunks is None else bool(batch.chunks)


def run_spans(
    tokens: Tensor,
    batch: AttentionMetadata,
    short_spans: Callable[[], None],
    chunks: Callable[[], None],
) -> None:
    """Calls each function if the batch may have such spans. Neither may depend on the other."""
    if has_chunks(tokens, batch) and batch.max_short_spans and _is_capturing(tokens):
        # Decodes wait for memory and chunks for arithmetic, so a graph runs the two side by side.
        main, side = torch.cuda.current_stream(), _side_stream(tokens.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            chunks()
        short_spans()
        main.wait_stream(side)
        return
    if batch.max_short_spans:
        short_spans()
    if has_chunks(tokens, batch):
        chunks()


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

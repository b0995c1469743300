"""What the model runner passes to a forward pass, besides the input embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from baton.kernels.metadata import AttentionMetadata


class LastTokens(NamedTuple):
    """The last token of each span, which is the only one whose logits are needed."""

    logits_indices: Tensor  # [spans]: their indices in the batch
    attn_metadata: AttentionMetadata  # of a batch of only these tokens


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """The batch and the KV cache of one forward pass."""

    attn_metadata: AttentionMetadata
    kv_cache: Tensor  # [layers, blocks, ...], as `baton.kernels.kv_layout` lays it out
    on_kv_written: Callable[[int], None]  # called with a layer's index once its KV write is queued
    # If given, the model returns only these tokens' hidden states. It drops the other tokens as
    # soon as the last layer has written their KV.
    last_tokens: LastTokens | None

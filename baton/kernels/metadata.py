"""What the kernels are told about a batch."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# The lengths at which a prompt's start goes to cuDNN. It builds a plan for each new length, which
# takes longer than it saves, so these are few and a node runs each one before it serves.
CUDNN_PREFILL_LENGTHS = range(2048, 16384 + 1, 1024)

NO_TOKEN = -1  # what sampling gives a row whose logits are not finite


class QKNorm(NamedTuple):
    """An RMS norm on each query and key head, before the rotation."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


class RoutingConfig(NamedTuple):
    """How a token's logits become its experts and their weights."""

    top_k: int
    is_sigmoid: bool = False  # or else scores are the softmax
    normalizes: bool = True  # the chosen scores, to a sum of 1
    least_sum: float = 1e-20  # that it divides by
    scale: float = 1.0
    groups: int = 1  # of adjacent experts; a group is as good as its two best together
    top_groups: int = 1  # from which the experts may come


class TopK(NamedTuple):
    experts: Tensor  # [tokens, top_k] int32; -1 for a padding token, or another rank's expert
    weights: Tensor  # [tokens, top_k] float32


class SamplingMetadata(NamedTuple):
    temperature: Tensor  # [rows] float32; 0 is greedy
    top_p: Tensor  # [rows] float32
    top_k: Tensor  # [rows] int32; 0 keeps all
    keys: Tensor  # [rows, 2] int32


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Spans of several sequences, end to end. All tensors are int32.

    A CUDA graph's batch is padded. A padding token has slot -1, and a padding span has no tokens.
    """

    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens]: block * block_size + offset, where its KV goes
    block_tables: Tensor  # [rows, blocks]
    rows: Tensor  # [spans]
    query_start_loc: Tensor  # [spans + 1]: where each span begins among the tokens
    seq_lens: Tensor  # [spans]: of the sequence, up to the end of the span
    counts: Tensor  # [2]: the short spans, which come first; and all that are no padding
    # What the host knows when it launches, which in a graph has to hold for every replay.
    max_short_spans: int
    short_span_len: int  # the most tokens in one of those; a power of two
    chunks: tuple[tuple[int, int], ...] | None  # (size, length) of the other spans; None for any

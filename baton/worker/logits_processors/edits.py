"""The edits that a logits processor can make. Each kind is applied to many rows in one call."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.worker.device_copy import to_device

# Finite, so that a banned token can still be sampled if a grammar allows no other.
_BAN = -1e30
# Lower than a ban, and still finite when it is divided by the lowest temperature.
_NOT_ALLOWED = -1e32

TokenIds = NDArray[np.int64]


class Bias(NamedTuple):
    """Adds to the logits of some tokens."""

    ids: TokenIds
    amounts: NDArray[np.float32]

    @classmethod
    def ban(cls, ids: Sequence[int]) -> "Bias":
        return cls(np.array(ids, np.int64), np.full(len(ids), _BAN, np.float32))

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        indices = _flat_indices(logits, rows, [edit.ids for edit in edits])
        amounts = to_device(np.concatenate([edit.amounts for edit in edits]), logits.device)
        logits.view(-1).index_add_(0, indices, amounts)


class AllowList(NamedTuple):
    """Puts every token but these below even a banned one."""

    ids: TokenIds  # distinct

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        indices = _flat_indices(logits, rows, [edit.ids for edit in edits])
        kept = logits.view(-1)[indices]
        logits.index_fill_(0, to_device(np.array(rows), logits.device), _NOT_ALLOWED)
        logits.view(-1).index_copy_(0, indices, kept)


class Rescale(NamedTuple):
    """Divides the positive logits of distinct tokens by a factor, and multiplies the negative."""

    ids: TokenIds
    factor: float

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        indices = _flat_indices(logits, rows, [edit.ids for edit in edits])
        per_row = np.array([edit.factor for edit in edits], np.float32)
        factors = to_device(per_row.repeat([len(edit.ids) for edit in edits]), logits.device)
        before = logits.view(-1)[indices]
        logits.view(-1).index_copy_(
            0, indices, (before / factors).where(before > 0, before * factors)
        )


class TokenMask(NamedTuple):
    """Rules out every token whose bit is not set."""

    bits: NDArray[np.uint8]  # the lowest bit first

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        bits = to_device(np.stack([edit.bits for edit in edits]), logits.device)
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        is_kept = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]].bool()
        indices = to_device(np.array(rows), logits.device)
        logits.index_copy_(0, indices, logits[indices].where(is_kept, -torch.inf))


class MaxLogitGap(NamedTuple):
    """Rules out every token whose logit is more than `gap` below the row's highest."""

    gap: float

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        gaps = to_device(np.array(edits, np.float32), logits.device)
        indices = to_device(np.array(rows), logits.device)
        selected = logits[indices]
        lowest = selected.amax(1, keepdim=True) - gaps
        logits.index_copy_(0, indices, selected.where(selected >= lowest, -torch.inf))


Edit = Bias | AllowList | Rescale | TokenMask | MaxLogitGap


def _flat_indices(logits: Tensor, rows: list[int], ids: list[TokenIds]) -> Tensor:
    """Returns where each row's tokens are in the flattened logits."""
    starts = (np.array(rows) * logits.shape[1]).repeat([len(each) for each in ids])
    return to_device(np.concatenate(ids) + starts, logits.device)

"""The few things that a rule can do to a row of logits, each done for many rows at once."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.worker.device_copy import to_device

# Finite, so that a token which a mask leaves as the only one can still be drawn.
BAN = -1e30

Ids = NDArray[np.int64]


class Bias(NamedTuple):
    """Adds to the logits of some tokens."""

    ids: Ids
    amounts: NDArray[np.float32]

    @classmethod
    def ban(cls, ids: Sequence[int]) -> "Bias":
        return cls(np.array(ids, np.int64), np.full(len(ids), BAN, np.float32))

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        places = _places(logits, rows, [edit.ids for edit in edits])
        amounts = to_device(np.concatenate([edit.amounts for edit in edits]), logits.device)
        logits.view(-1).index_add_(0, places, amounts)


class Penalty(NamedTuple):
    """Makes distinct tokens less likely by a factor on their logits, whatever the sign."""

    ids: Ids
    factor: float

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        places = _places(logits, rows, [edit.ids for edit in edits])
        each = np.array([edit.factor for edit in edits], np.float32)
        factors = to_device(each.repeat([len(edit.ids) for edit in edits]), logits.device)
        before = logits.view(-1)[places]
        logits.view(-1).index_copy_(
            0, places, (before / factors).where(before > 0, before * factors)
        )


class TokenMask(NamedTuple):
    """Rules out every token whose bit is not set."""

    bits: NDArray[np.uint8]  # the lowest bit first

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        bits = to_device(np.stack([edit.bits for edit in edits]), logits.device)
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        is_kept = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]].bool()
        at = to_device(np.array(rows), logits.device)
        logits.index_copy_(0, at, logits[at].where(is_kept, -torch.inf))


class MaxLogitGap(NamedTuple):
    """Rules out every token that is further than this below the best."""

    depth: float

    @classmethod
    def apply(cls, logits: Tensor, rows: list[int], edits: Sequence[Self]) -> None:
        depths = to_device(np.array(edits, np.float32), logits.device)
        at = to_device(np.array(rows), logits.device)
        some = logits[at]
        lowest = some.amax(1, keepdim=True) - depths
        logits.index_copy_(0, at, some.where(some >= lowest, -torch.inf))


Edit = Bias | Penalty | TokenMask | MaxLogitGap


def _places(logits: Tensor, rows: list[int], ids: list[Ids]) -> Tensor:
    starts = (np.array(rows) * logits.shape[1]).repeat([len(each) for each in ids])
    return to_device(np.concatenate(ids) + starts, logits.device)

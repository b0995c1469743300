"""Where a checkpoint's tensors go, on a rank that may keep only some of each."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from torch import Tensor, nn


class Share(NamedTuple):
    """What a rank keeps of one dimension."""

    kept: range
    whole: int

    @classmethod
    def all(cls, whole: int) -> Self:
        return cls(range(whole), whole)

    @property
    def size(self) -> int:
        return len(self.kept)

    def keep(self, units: range, unit_size: int = 1) -> Self:
        return self._replace(kept=range(units.start * unit_size, units.stop * unit_size))


class Part(NamedTuple):
    window: tuple[slice, ...]  # of the stored tensor
    view: Tensor


class Target(NamedTuple):
    shape: tuple[int, ...]  # as it is stored
    parts: tuple[Part, ...] = ()  # none, if it belongs to other ranks

    @classmethod
    def of(cls, view: Tensor, *shares: Share) -> Self:
        """Dimensions past the `shares` are whole."""
        shares += tuple(map(Share.all, view.shape[len(shares) :]))
        window = tuple(slice(share.kept.start, share.kept.stop) for share in shares)
        return cls(tuple(share.whole for share in shares), (Part(window, view),))

    def fill(self, rows: Tensor, first_row: int = 0) -> None:
        """Takes what it keeps of some of the stored tensor's rows."""
        for (kept, *others), view in self.parts:
            start, stop = max(kept.start, first_row), min(kept.stop, first_row + len(rows))
            if start < stop:
                ours = rows[slice(start - first_row, stop - first_row), *others]
                view[start - kept.start : stop - kept.start].copy_(ours)


NamedTargets = Iterator[tuple[str, Target]]


class Divisible(nn.Module):
    """Its weights are not simply the tensors of the same names in a checkpoint."""

    def targets(self, path: str, kind: str) -> NamedTargets:
        """Those that fill its parameter `kind`."""
        raise NotImplementedError

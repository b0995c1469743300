"""Where a checkpoint's tensors go, on a rank that may keep only some of each."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from torch import Tensor, nn

from baton.layers.quantization.fp8_scales import quantize

_ROUNDED_AT_ONCE = 1 << 22  # elements: an update has little memory to spare


class ShardRange(NamedTuple):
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


class ScaleView(NamedTuple):
    values: Tensor  # [..., rows, groups]
    width: int | None  # the columns in a group; None if a scale has to cover a whole stored row


class ShardView(NamedTuple):
    window: tuple[slice, ...]  # of the stored tensor
    view: Tensor
    scales: ScaleView | None = None  # if the view is in e4m3

    def fill(self, rows: Tensor, at: int = 0) -> None:
        """Takes whole plain rows, so that their scales do not depend on what a rank keeps."""
        if not self.scales:
            self.view[at : at + len(rows)].copy_(rows[:, *self.window[1:]])
            return
        for some in rows[:, *self.window[1:-1]].split(_ROUNDED_AT_ONCE // rows[0].numel() or 1):
            data, scales = quantize(some.to(self.view.device))
            self.view[at : at + len(some)].copy_(data[..., self.window[-1]])
            self.scales.values[at : at + len(some)].copy_(scales)
            at += len(some)


class WeightLoader(NamedTuple):
    shape: tuple[int, ...]  # as it is stored
    parts: tuple[ShardView, ...] = ()  # none, if it belongs to other ranks

    @classmethod
    def of(cls, view: Tensor, *shares: ShardRange, scales: ScaleView | None = None) -> Self:
        """Dimensions past the `shares` are whole."""
        shares += tuple(map(ShardRange.all, view.shape[len(shares) :]))
        window = tuple(slice(share.kept.start, share.kept.stop) for share in shares)
        return cls(tuple(share.whole for share in shares), (ShardView(window, view, scales),))

    def fill(self, rows: Tensor, first_row: int = 0) -> None:
        """Takes what it keeps of some of the stored tensor's rows."""
        for part in self.parts:
            kept = part.window[0]
            start, stop = max(kept.start, first_row), min(kept.stop, first_row + len(rows))
            if start < stop:
                part.fill(rows[start - first_row : stop - first_row], start - kept.start)


NamedLoaders = Iterator[tuple[str, WeightLoader]]


class ShardedModule(nn.Module):
    """Its weights are not simply the tensors of the same names in a checkpoint."""

    def targets(self, path: str, kind: str) -> NamedLoaders:
        """Those that fill its parameter `kind`."""
        raise NotImplementedError

"""Tracks one weight update from a trainer's memory, as its buckets arrive."""

from collections.abc import Collection
from math import prod

import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.weight_updates import TensorSlice, TensorSpec
from baton.distributed.weight_transports import WeightTransport
from baton.layers.weight_loader import WeightLoader
from baton.models import tied_embeddings
from baton.models.base import CausalLM


class UpdateSession:
    """An update in progress: its transport, its tensors, and how many rows of each are written."""

    def __init__(
        self,
        transport: WeightTransport,
        tensors: Collection[TensorSpec],
        loaders: dict[str, WeightLoader],
    ) -> None:
        self.transport = transport
        self.tensors = tensors
        self.loaders = loaders  # by the model's name for the tensor
        self._written_rows = dict.fromkeys(loaders, 0)
        self._dtypes = {tensor.name: tensor.dtype for tensor in tensors}

    @property
    def is_complete(self) -> bool:
        return all(self._written_rows[name] == each.rows for name, each in self.loaders.items())

    def read(self, part: TensorSlice, name: str) -> Tensor | None:
        """Returns a view of the slice in the bucket, or None if the model has no weight `name`."""
        if part.name not in self._dtypes:
            raise BatonError(f"{part.name} was not announced")
        if name not in self.loaders:
            return None
        num_rows, row_shape = self.loaders[name].rows, self.loaders[name].shape[1:]
        written = self._written_rows[name]
        if part.first_row != written or part.first_row + part.rows > num_rows:
            raise BatonError(f"{part.name} needs its rows in order, from {written:,} on")
        dtype: torch.dtype = getattr(torch, self._dtypes[part.name])
        bucket, size_bytes = self.transport.bucket, part.rows * prod(row_shape) * dtype.itemsize
        if part.offset % dtype.itemsize or part.offset + size_bytes > len(bucket):
            raise BatonError(f"the rows of {part.name} are misaligned, or outside the bucket")
        return bucket[part.offset :][:size_bytes].view(dtype).view(part.rows, *row_shape)

    def write(self, name: str, rows: Tensor) -> None:
        """Writes the next rows of a weight."""
        self.loaders[name].fill(rows, self._written_rows[name])
        self._written_rows[name] += len(rows)

    def needs_untied_head(self, model: CausalLM, name: str, rows: Tensor) -> bool:
        """Returns whether these next rows show that the LM head differs from the embeddings.

        A tied model writes both tensors into one weight. So whichever comes second is compared
        with the rows that the first has already written.
        """
        if model.lm_head:
            return False
        tied_names = tied_embeddings.embeddings_name(model), tied_embeddings.LM_HEAD_NAME
        if name not in tied_names:
            return False
        first_row = self._written_rows[name]
        written = max(self._written_rows.get(each, 0) for each in tied_names)
        current = model.head.weight[first_row : min(first_row + len(rows), written)]
        return not torch.equal(current, rows[: len(current)].to(current))

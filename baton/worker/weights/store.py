"""A rank's weights: which they are, where they sleep, and how others take their place.

They are written in place, so graphs and tapes outlive an update. They do not outlive a sleep.
An update may also untie the model's head, and the runner then captures its graphs again.
"""

import json
import mmap
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from threading import Lock

import torch
from torch import Tensor

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.digests import weights_digest
from baton.core.addresses import Endpoint
from baton.core.desired_state import INITIAL_WEIGHTS_ID, NO_WEIGHTS_ID, WeightsInfo
from baton.core.errors import BatonError
from baton.core.units import ceil_div
from baton.core.weight_updates import (
    TensorSlice,
    TensorSpec,
    UpdateBucket,
    WeightSource,
    WeightTransportSpec,
)
from baton.distributed.weight_transports import WEIGHT_TRANSPORTS, WeightTransport
from baton.kernels.events import record_event
from baton.layers.weight_loader import WeightLoader
from baton.models import loader, tied_embeddings
from baton.models.base import CausalLM
from baton.worker.pinned_memory import allocate_pinned
from baton.worker.weights import peer_weights


class WeightStore:
    """One thread calls it. It writes only while it has no weights, so never under a step."""

    def __init__(
        self, model: CausalLM, config: ModelConfig, endpoint: Endpoint, token: str
    ) -> None:
        self.id = INITIAL_WEIGHTS_ID
        self.is_asleep = False
        self._config = config
        self._endpoint = endpoint
        self._token = token
        self._weights: list[Tensor] = list(model.parameters())
        self._model = model
        self._targets = loader.WeightMatcher(model)
        self._embeddings_name = tied_embeddings.embeddings_name(model)
        self._device = self._weights[0].device
        self._parked: list[Tensor] = []  # kept for the next sleep, since pinning takes seconds
        # An update need not bring these, so they outlast any sleep, as copies on the host.
        self._optional = [
            w for name, w in model.named_parameters() if name.startswith(model.optional_prefixes)
        ]
        self._set_aside: list[Tensor] = []
        self._lock = Lock()  # against the threads that lend
        self._inflow: _Inflow | None = None

    def invalidate(self) -> None:
        with self._lock:
            self.id = NO_WEIGHTS_ID

    def sleep(self) -> None:
        """Weights that it has go to the host, or stay there. Others are dropped."""
        if not self.is_asleep:
            self._set_aside = [weight.to("cpu", copy=True) for weight in self._optional]
        if self.id == NO_WEIGHTS_ID:
            self._parked = []
        elif self.is_asleep or self._device.type == "cpu":
            self.is_asleep = True
            return
        else:
            self._park()
        with self._lock:
            self.is_asleep = True
            for weight in self._weights:
                weight.untyped_storage().resize_(0)

    def wake(self) -> None:
        """If there is too little memory, it gives back what it got and sleeps on."""
        absent = [weight for weight in self._weights if not weight.untyped_storage().size()]
        try:
            for index, weight in enumerate(absent):
                weight.untyped_storage().resize_(weight.nbytes)
                if self.id != NO_WEIGHTS_ID:
                    weight.copy_(self._parked[index], non_blocking=True)
        except torch.OutOfMemoryError as error:
            for weight in absent:
                weight.untyped_storage().resize_(0)
            raise BatonError("too little GPU memory for the weights; free some first") from error
        for weight, copy in zip(self._optional, self._set_aside, strict=False):
            weight.copy_(copy)
        record_event(self._device).wait()
        self._set_aside, self.is_asleep = [], False

    def validate_checkpoint(self, folder: str) -> str:
        """Raises unless the checkpoint fits the model. Returns the digest of its weights."""
        path = Path(folder or self._config.folder)
        self._targets.match(loader.read_tensor_specs(path), are_files=True)
        if (path / "config.json").exists():
            self._check_config(path)
        return weights_digest(path)

    def load(self, weights: WeightsInfo, lender: WeightSource | None) -> None:
        if self.id == weights.id:
            return
        self.invalidate()  # an earlier update may have reached this rank, and not the node's others
        if lender:
            self._borrow(lender, weights.id)
        elif (folder := weights.folder) is None:
            raise BatonError(f"version {weights.version} has no folder, so a peer must lend it")
        else:
            self._expect(folder, weights.digest)
            try:
                loader.load_weights(self._model, Path(folder or self._config.folder))
            finally:
                self._adopt_head()
            self._expect(folder, weights.digest)
        record_event(self._device).wait()
        self.id = weights.id

    def lend(self, weights_id: str) -> WeightSource:
        """Returns the address at which a peer can fetch them, while this rank goes on serving."""

        def copies() -> Iterator[Tensor]:
            chunks = peer_weights.chunks(self._weights)
            while True:
                with self._lock:
                    if self.id != weights_id or self.is_asleep:
                        raise BatonError("they have changed, or gone to sleep")
                    if (chunk := next(chunks, None)) is None:
                        return
                    copy = chunk.to("cpu", copy=True)
                yield copy

        terms = self._terms(weights_id, self._weights)
        address = peer_weights.lend(copies(), self._endpoint, self._token, terms)
        return replace(address, has_shared_head=not self._model.lm_head)

    def plug(self, tensors: Collection[TensorSpec], conduit: WeightTransportSpec) -> None:
        self.unplug()
        targets = self._targets.match(tensors)
        end = WEIGHT_TRANSPORTS[conduit.kind](conduit, self._endpoint.advertised_host)
        self._inflow = _Inflow(end, tensors, targets)

    def pour(self, pour: UpdateBucket) -> None:
        if not (inflow := self._inflow):
            raise BatonError("no update has begun")
        inflow.end.transfer(pour.size_bytes)
        if self.id != pour.weights.id:
            self.invalidate()
            try:
                for part in pour.slices:
                    self._take(inflow, part)
            finally:
                record_event(self._device).wait()  # the trainer is about to fill the bucket again
            if inflow.is_complete:
                self.id = pour.weights.id

    def unplug(self) -> None:
        inflow, self._inflow = self._inflow, None
        if inflow:
            inflow.end.close()

    def _take(self, inflow: "_Inflow", part: TensorSlice) -> None:
        if (rows := inflow.rows_of(part)) is None:
            return
        name = loader.strip_model_prefix(part.name)
        if not self._model.lm_head and self._splits_head(inflow, name, rows, part.first_row):
            self._model.untie_head()
            self._adopt_head()
        inflow.write(name, rows)

    def _splits_head(self, inflow: "_Inflow", name: str, rows: Tensor, first_row: int) -> bool:
        """Whether rows of the head differ from those that came as embeddings, or the reverse."""
        pair = self._embeddings_name, tied_embeddings.LM_HEAD_NAME
        if name not in pair:
            return False
        written = max(inflow.written_rows.get(each, 0) for each in pair)
        held = self._model.head.weight[first_row : min(first_row + len(rows), written)]
        return not torch.equal(held, rows[: len(held)].to(held))

    def _adopt_head(self) -> None:
        """Takes the model's head among the weights, if it has just been untied."""
        if len(weights := list(self._model.parameters())) > len(self._weights):
            self._weights, self._parked = list[Tensor](weights), []
            self._targets = loader.WeightMatcher(self._model)
            if self._inflow:
                self._inflow.targets = self._targets.match(self._inflow.tensors)

    def _borrow(self, lender: WeightSource, weights_id: str) -> None:
        model = self._model
        if not lender.has_shared_head:
            model.untie_head()
            self._adopt_head()
        unsent = model.lm_head.weight if model.lm_head and lender.has_shared_head else None
        sent = [weight for weight in self._weights if weight is not unsent]
        peer_weights.borrow(sent, lender, self._token, self._terms(weights_id, sent))
        if unsent is not None:
            unsent.copy_(model.embeddings.weight)

    def _park(self) -> None:
        if not self._parked:
            sizes = [ceil_div(w.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE for w in self._weights]
            parts = allocate_pinned(sum(sizes), True, "sleep at level 2").split(sizes)
            pairs = zip(parts, self._weights, strict=True)
            self._parked = [part[: w.nbytes].view(w.dtype).view(w.shape) for part, w in pairs]
        for parked, weight in zip(self._parked, self._weights, strict=True):
            parked.copy_(weight, non_blocking=True)
        record_event(self._device).wait()

    def _check_config(self, folder: Path) -> None:
        """Raises if the folder's weights are meant for other settings than the model has."""
        ours, theirs = map(
            self._model.effective_config, (self._config, self._config.with_config_json_of(folder))
        )
        for key, value in ours.items():
            if theirs.get(key) != value:
                raise BatonError(
                    f"{folder / 'config.json'} has {key} {json.dumps(theirs.get(key))}, but the "
                    f"served model has {json.dumps(value)}. An update changes only weights; "
                    "restart the cluster from that folder"
                )

    def _expect(self, folder: str, wanted: str) -> None:
        if self.validate_checkpoint(folder) != wanted:
            raise BatonError(f"{folder or self._config.folder} no longer holds those weights")

    def _terms(self, weights_id: str, weights: Iterable[Tensor]) -> str:
        shapes = [(list(weight.shape), weight.dtype) for weight in weights]
        return f"{weights_id} {self._model.group.shard.rank} {shapes}"


class _Inflow:
    """An update from a trainer's memory, and how far each weight has got."""

    def __init__(
        self,
        end: WeightTransport,
        tensors: Collection[TensorSpec],
        targets: dict[str, WeightLoader],
    ) -> None:
        self.end = end
        self.tensors = tensors
        self.targets = targets
        self.written_rows = dict.fromkeys(targets, 0)
        self._dtypes = {tensor.name: tensor.dtype for tensor in tensors}

    @property
    def is_complete(self) -> bool:
        return all(self.written_rows[name] == each.shape[0] for name, each in self.targets.items())

    def rows_of(self, part: TensorSlice) -> Tensor | None:
        """A view of the slice in the bucket, or None if the model can do without that tensor."""
        if part.name not in self._dtypes:
            raise BatonError(f"{part.name} was not announced")
        if (name := loader.strip_model_prefix(part.name)) not in self.targets:
            return None
        (rows, *row_shape), written = self.targets[name].shape, self.written_rows[name]
        if part.first_row != written or part.first_row + part.rows > rows:
            raise BatonError(f"{part.name} needs its rows in order, from {written:,} on")
        dtype: torch.dtype = getattr(torch, self._dtypes[part.name])
        size_bytes = part.rows * prod(row_shape) * dtype.itemsize
        if part.offset % dtype.itemsize or part.offset + size_bytes > len(self.end.bucket):
            raise BatonError(f"the rows of {part.name} are misaligned, or outside the bucket")
        return self.end.bucket[part.offset :][:size_bytes].view(dtype).view(part.rows, *row_shape)

    def write(self, name: str, rows: Tensor) -> None:
        """Writes the next rows of a weight."""
        self.targets[name].fill(rows, self.written_rows[name])
        self.written_rows[name] += len(rows)

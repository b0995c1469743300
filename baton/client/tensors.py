"""Sends a trainer's tensors to a cluster through one bucket, whatever their size."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, replace
from math import prod

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from baton.client.http import Caller, ClusterError
from baton.core.units import ceil_div
from baton.core.weight_updates import (
    TensorSlice,
    TensorSpec,
    WeightTransportKind,
    WeightTransportSpec,
)
from baton.distributed.weight_transports import NO_IPC, WEIGHT_TRANSPORTS, WeightTransport

log = logging.getLogger(__name__)

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

# Each bucket costs a round trip. A container's /dev/shm may have only 64 MiB.
BUCKET_BYTES = {
    WeightTransportKind.SHM: 32 << 20,
    WeightTransportKind.GLOO: 128 << 20,
    WeightTransportKind.IPC: 1 << 30,
    WeightTransportKind.NCCL: 512 << 20,
}
_ALIGNMENT_BYTES = 256
# What DDP, FSDP, torch.compile and activation checkpointing add to a name.
_WRAPPERS = re.compile(
    r"^(_orig_mod\.)?module\.|_(fsdp_wrapped_module|checkpoint_wrapped_module|orig_mod)\."
)


def send(
    call: Caller,
    weights: NamedTensors,
    terms: Mapping[str, object],
    via: str,
    host: str,
    bucket_bytes: int | None,
) -> None:
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    tensors = {_WRAPPERS.sub("", name): tensor.detach() for name, tensor in pairs}
    whole = ((name, _gathered(tensor)) for name, tensor in tensors.items())
    is_sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())

    def send_by(kind: str) -> None:
        conduit = _plan(list(tensors.values()), kind, bucket_bytes)
        with closing(WEIGHT_TRANSPORTS[conduit.kind](conduit, host)) as end:
            begin = {
                "tensors": [asdict(_describe(*pair)) for pair in tensors.items()],
                "conduit": asdict(replace(conduit, address=end.address)),
            }
            begun = call("/v1/update_weights/begin", {**begin, **terms})
            end.join(begun["world_size"])
            _pour_all(call, f"/v1/update_weights/{begun['id']}", end, whole)

    try:
        if not is_sharded or torch.distributed.get_rank() == 0:
            send_by(via)
    except ClusterError as error:
        if via != "auto" or NO_IPC not in str(error):
            raise
        log.warning("sending the weights by shm, not ipc: %s", error)
        send_by("shm")  # the refusal came before the first tensor was taken
    finally:
        deque(whole, maxlen=0)  # every rank takes part in every gather, even after a refusal


def _plan(tensors: list[Tensor], via: str, bucket_bytes: int | None) -> WeightTransportSpec:
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    kind = WeightTransportKind(("ipc" if on_gpu else "shm") if via == "auto" else via)
    all_bytes = sum(_aligned(tensor.numel() * tensor.element_size()) for tensor in tensors)
    size_bytes = min(bucket_bytes or BUCKET_BYTES[kind], all_bytes)
    return WeightTransportSpec(kind, "", _aligned(max(size_bytes, 1, *map(_row_bytes, tensors))))


def _pour_all(
    call: Caller, path: str, end: WeightTransport, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    try:
        with ThreadPoolExecutor(1) as caller:  # a broadcast needs both sides at once
            for slices, size_bytes in _fill(end.bucket, tensors):
                if end.bucket.is_cuda:
                    torch.cuda.current_stream().synchronize()
                body = {"slices": list(map(asdict, slices)), "size_bytes": size_bytes}
                taken = caller.submit(call, f"{path}/bucket", body)
                end.pass_on(size_bytes)
                taken.result()
    except BaseException:
        with suppress(ClusterError):  # frees the cluster for another try
            call(f"{path}/finish", {})
        raise
    call(f"{path}/finish", {})


def _fill(
    bucket: Tensor, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[list[TensorSlice], int]]:
    """Yields each time that the bucket is full: what is in it, and how many bytes."""
    slices, used = list[TensorSlice](), 0
    for name, tensor in tensors:
        first, row_bytes = 0, _row_bytes(tensor)
        while first < len(tensor):
            if len(bucket) - used < row_bytes:
                yield slices, used
                slices, used = [], 0
            rows = tensor[first : first + (len(bucket) - used) // row_bytes]
            bucket[used:][: len(rows) * row_bytes].view(rows.dtype).view(rows.shape).copy_(rows)
            slices.append(TensorSlice(name, first, len(rows), used))
            first, used = first + len(rows), _aligned(used + len(rows) * row_bytes)
    yield slices, used


def _gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _describe(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _row_bytes(tensor: Tensor) -> int:
    return prod(tensor.shape[1:]) * tensor.element_size()


def _aligned(size_bytes: int) -> int:
    return ceil_div(size_bytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES

"""Sends a trainer's tensors to a cluster through one bucket, whatever their size."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, replace
from math import prod

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from baton.client.http import ClusterError, JsonClient
from baton.client.names import unwrapped
from baton.core.units import ceil_div
from baton.core.weight_updates import (
    TensorSlice,
    TensorSpec,
    WeightTransportKind,
    WeightTransportSpec,
)
from baton.distributed.weight_transports import IPC_UNAVAILABLE, WEIGHT_TRANSPORTS, WeightTransport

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


def send_weights(
    call: JsonClient,
    weights: NamedTensors,
    options: Mapping[str, object],
    via: str,
    host: str,
    bucket_bytes: int | None,
) -> None:
    """Runs one update: begins it, sends the tensors bucket by bucket, and finishes it."""
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    tensors = {unwrapped(name): tensor.detach() for name, tensor in pairs}
    full_tensors = ((name, _full_tensor(tensor)) for name, tensor in tensors.items())
    is_sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())

    def send_via(kind: str) -> None:
        spec = _transport_spec(list(tensors.values()), kind, bucket_bytes)
        with closing(WEIGHT_TRANSPORTS[spec.kind](spec, host)) as transport:
            begin = {
                "tensors": [asdict(_describe(*pair)) for pair in tensors.items()],
                "conduit": asdict(replace(spec, address=transport.address)),
            }
            begun = call("/v1/update_weights/begin", {**begin, **options})
            transport.set_world_size(begun["world_size"])
            _send_buckets(call, f"/v1/update_weights/{begun['id']}", transport, full_tensors)

    try:
        if not is_sharded or torch.distributed.get_rank() == 0:
            send_via(via)
    except ClusterError as error:
        if via != "auto" or IPC_UNAVAILABLE not in str(error):
            raise
        log.warning("sending the weights by shm, not ipc: %s", error)
        send_via("shm")  # the refusal came before any tensor was consumed
    finally:
        deque(full_tensors, maxlen=0)  # every rank must join every gather, even after an error


def _transport_spec(
    tensors: list[Tensor], via: str, bucket_bytes: int | None
) -> WeightTransportSpec:
    """Chooses the transport, and a bucket size that holds at least one row of any tensor."""
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    kind = WeightTransportKind(("ipc" if on_gpu else "shm") if via == "auto" else via)
    all_bytes = sum(_aligned(tensor.numel() * tensor.element_size()) for tensor in tensors)
    size_bytes = min(bucket_bytes or BUCKET_BYTES[kind], all_bytes)
    return WeightTransportSpec(kind, "", _aligned(max(size_bytes, 1, *map(_row_bytes, tensors))))


def _send_buckets(
    call: JsonClient, path: str, transport: WeightTransport, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    try:
        with ThreadPoolExecutor(1) as thread:  # a broadcast needs sender and receivers at once
            for slices, size_bytes in _fill_buckets(transport.bucket, tensors):
                if transport.bucket.is_cuda:
                    torch.cuda.current_stream().synchronize()
                body = {"slices": list(map(asdict, slices)), "size_bytes": size_bytes}
                received = thread.submit(call, f"{path}/bucket", body)
                transport.transfer(size_bytes)
                received.result()
    except BaseException:
        with suppress(ClusterError):  # ends the update, so that another can begin
            call(f"{path}/finish", {})
        raise
    call(f"{path}/finish", {})


def _fill_buckets(
    bucket: Tensor, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[list[TensorSlice], int]]:
    """Fills the bucket with whole rows, and yields its slices and size whenever it is full."""
    slices, used_bytes = list[TensorSlice](), 0
    for name, whole in tensors:
        tensor = torch.atleast_1d(whole)
        first, row_bytes = 0, _row_bytes(tensor)
        while first < len(tensor):
            if len(bucket) - used_bytes < row_bytes:
                yield slices, used_bytes
                slices, used_bytes = [], 0
            rows = tensor[first : first + (len(bucket) - used_bytes) // row_bytes]
            bucket[used_bytes:][: len(rows) * row_bytes].view(rows.dtype).view(rows.shape).copy_(
                rows
            )
            slices.append(TensorSlice(name, first, len(rows), used_bytes))
            first, used_bytes = first + len(rows), _aligned(used_bytes + len(rows) * row_bytes)
    yield slices, used_bytes


def _full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _describe(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _row_bytes(tensor: Tensor) -> int:
    return prod(tensor.shape[1:]) * tensor.element_size()


def _aligned(size_bytes: int) -> int:
    return ceil_div(size_bytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES

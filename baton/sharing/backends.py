"""Process groups that stand alone, so that `torch.distributed`'s default one is left to others."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from baton.core.addresses import listen

_DISTRIBUTED: Any = torch.distributed  # its stubs leave out most of what a lone group needs

Store = Any
Backend = Any


def open_store(host: str, timeout: timedelta) -> Store:
    """Where a group's members find each other. It has a `port`."""
    # Left to itself, the store would listen on every interface.
    listener = listen(host)
    port = listener.getsockname()[1]
    return _DISTRIBUTED.TCPStore(
        host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )


def reach_store(host: str, port: int, timeout: timedelta) -> Store:
    return _DISTRIBUTED.TCPStore(host, port, timeout=timeout)


def connect(store: Store, name: str, rank: int, size: int, gloo_host: str | None) -> Backend:
    """gloo listens on `gloo_host`, and waits for all members. Without one, it is NCCL."""
    if gloo_host is None:
        backend, options = _DISTRIBUTED.ProcessGroupNCCL, _DISTRIBUTED.ProcessGroupNCCL.Options()
    else:
        backend, options = _DISTRIBUTED.ProcessGroupGloo, _DISTRIBUTED.ProcessGroupGloo._Options()
        options._devices = [backend.create_device(hostname=gloo_host)]
    options._timeout = store.timeout
    return backend(_DISTRIBUTED.PrefixStore(name, store), rank, size, options)


def add_up(backend: Backend, part: Tensor) -> None:
    _call(backend.allreduce, _DISTRIBUTED.AllreduceOptions(), [part])


def broadcast(backend: Backend, value: Tensor) -> None:
    """From rank 0."""
    _call(backend.broadcast, _DISTRIBUTED.BroadcastOptions(), [value])


def gather(backend: Backend, parts: Tensor, part: Tensor) -> None:
    options = _DISTRIBUTED.distributed_c10d.AllgatherOptions()
    _call(backend._allgather_base, options, parts.view(-1), part.view(-1))


def _call(collective: Callable[..., Any], options: Any, *tensors: object) -> None:
    """What the calling thread does next, or queues on its stream, comes after it."""
    options.asyncOp = False  # else NCCL goes over to a stream of its own and back, every time
    if work := collective(*tensors, options):
        work.wait()

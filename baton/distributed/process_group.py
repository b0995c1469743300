"""Process groups that stand alone, so that `torch.distributed`'s default one is left to others."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from baton.wire.sockets import listen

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
    """Joins a node's ranks. With a `gloo_host` to listen on it is gloo, and otherwise NCCL.

    An NCCL failure ends the process. A rank that went on would compute with partial sums.
    """
    if gloo_host is not None:
        return _gloo(store, name, rank, size, gloo_host)
    with _variables(TORCH_NCCL_BLOCKING_WAIT="0", TORCH_NCCL_ASYNC_ERROR_HANDLING="3"):
        return _nccl(store, name, rank, size, _DISTRIBUTED.ProcessGroupNCCL.Options())


class BroadcastGroup:
    """Carries a trainer's buckets. If a member dies or freezes, the others get a `RuntimeError`."""

    def __init__(self, store: Store, rank: int, size: int, gloo_host: str | None) -> None:
        self._timeout_s = int(store.timeout.total_seconds())
        self._is_nccl = gloo_host is None
        if gloo_host is not None:
            self._backend = _gloo(store, "weights", rank, size, gloo_host)
            return
        options = _DISTRIBUTED.ProcessGroupNCCL.Options()
        options.config.blocking = 0  # a blocking NCCL waits for ever for a member that never joins
        # With this, torch raises errors from `wait`, and starts no watchdog to end the process.
        with _variables(TORCH_NCCL_BLOCKING_WAIT="1"):
            self._backend = _nccl(store, "weights", rank, size, options)

    def broadcast(self, value: Tensor) -> None:
        """Returns when `value` holds rank 0's bytes."""
        with _variables(TORCH_NCCL_NONBLOCKING_TIMEOUT=str(self._timeout_s)):
            self._backend.broadcast([value], _DISTRIBUTED.BroadcastOptions()).wait()

    def close(self) -> None:
        if self._is_nccl:
            self._backend.abort()  # a shutdown would wait for the other members
        del self._backend


def _gloo(store: Store, name: str, rank: int, size: int, host: str) -> Backend:
    gloo = _DISTRIBUTED.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], store.timeout
    return gloo(_DISTRIBUTED.PrefixStore(name, store), rank, size, options)


def _nccl(store: Store, name: str, rank: int, size: int, options: Any) -> Backend:
    options._timeout = store.timeout
    return _DISTRIBUTED.ProcessGroupNCCL(_DISTRIBUTED.PrefixStore(name, store), rank, size, options)


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    """Sets environment variables for a while. torch takes these settings in no other way."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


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

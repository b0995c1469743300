"""Process groups that stand alone, so that `torch.distributed`'s default one is left to others."""

from datetime import timedelta
from typing import Any

import torch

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

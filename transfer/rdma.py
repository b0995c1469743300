"""The `rdma` transport: one-sided writes over verbs, by UCX through NIXL."""

import os
import struct
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from threading import Event, Lock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton.core.kv_transfer import KVTransfer
from baton.core.pool_spec import PoolSpec, Segment
from baton.kernels.events import DeviceEvent
from transfer import nics
from transfer.errors import TransferError, TransferTimeoutError
from transfer.pool import Pool
from transfer.transport import Channel, Send, Transport, TransportConfig

_REGION = struct.Struct("<Q?I")  # where a pool starts, whether on a GPU, and on which
_VERBS = ("rc", "dc", "ud", "ib")
_IDLE_US = 100_000  # how long NIXL's thread sleeps with nothing to do; by default it spins
_SLOWEST_BYTES_PER_S = 1e6  # NIXL reports no progress, so a write's deadline grows with its size


def verbs_only(asked: str, on_gpu: bool) -> str:
    """A value for UCX_TLS. UCX does not say what it took, so it must have nothing else to take."""
    names = [] if asked.startswith("^") else asked.split(",")
    verbs = [name for name in names if name.partition("_")[0] in _VERBS] or ["rc"]
    return ",".join(verbs + ["cuda_copy"] * on_gpu)  # that one tells UCX what GPU memory is


@contextmanager
def _translated(hint: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no common base
        raise TransferError(f"NIXL: {error}{hint}") from error


class RdmaTransport(Transport):
    def __init__(self, pool: Pool, site: TransportConfig) -> None:
        self.pool = pool
        self.timeout_s = site.timeout_s
        data = pool.data
        gpu = _bus_id(data.device) if data.is_cuda else None
        chosen = nics.choose(site.rdma_devices, gpu)
        os.environ["UCX_NET_DEVICES"] = ",".join(chosen)
        os.environ["UCX_TLS"] = verbs_only(os.environ.get("UCX_TLS", ""), data.is_cuda)
        self.allocation = (data.data_ptr(), data.is_cuda, data.device.index or 0)
        self._users: Counter[str] = Counter()  # channels to each remote agent
        self._lock = Lock()
        foreign = ", ".join(nics.without_provider(chosen))
        with _translated(foreign and f" (its wheel drives only mlx5 NICs, and not {foreign})"):
            from nixl_cu13 import _bindings

            self.nixl: Any = _bindings
            config = self.nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _IDLE_US
            config.syncMode = self.nixl.NIXL_THREAD_SYNC_STRICT
            self.agent = self.nixl.nixlAgent(uuid.uuid4().hex, config)
            self.agent.createBackend("UCX", {})
            whole = [(data.data_ptr(), len(data), self.allocation[2], "")]
            self._registered = self.nixl.nixlRegDList(self.kind(data.is_cuda), whole)
            self.agent.registerMem(self._registered)
            self.address = _REGION.pack(*self.allocation) + self.agent.getLocalMD()

    @staticmethod
    def unavailable_reason(site: TransportConfig) -> str | None:
        try:
            nics.choose(site.rdma_devices, None)
        except TransferError as error:
            return str(error)
        return None if find_spec("nixl_cu13") else "it needs `pip install 'baton-serve[rdma]'`"

    def kind(self, on_gpu: bool) -> Any:
        return self.nixl.VRAM_SEG if on_gpu else self.nixl.DRAM_SEG

    def open(self, address: bytes, target: PoolSpec) -> Channel:
        with self._lock, _translated():
            allocation = _REGION.unpack_from(address)
            remote = self.agent.loadRemoteMD(address[_REGION.size :]).decode()
            self._users[remote] += 1
        return _RdmaChannel(self, remote, allocation, target)

    def close(self) -> None:
        with _translated():
            self.agent.deregisterMem(self._registered, [])

    def forget(self, remote: str) -> None:
        with self._lock:
            self._users[remote] -= 1
            if not self._users[remote]:
                del self._users[remote]
                with suppress(TransferError), _translated():  # a failure makes NIXL forget too
                    self.agent.invalidateRemoteMD(remote)


class _RdmaChannel(Channel):
    def __init__(
        self, transport: RdmaTransport, remote: str, allocation: tuple[Any, ...], target: PoolSpec
    ) -> None:
        self._transport = transport
        self._remote = remote
        self._allocation = allocation
        self._target = target

    def plan(self, transfer: KVTransfer) -> Send:
        transport, agent = self._transport, self._transport.agent
        sources, targets = np.array((transfer.sources, transfer.targets), np.uint64)

        def send(segments: Sequence[Segment], after: DeviceEvent) -> None:
            if not segments:
                return
            ours = [(s.regions, s.source_offset, s.size) for s in segments]
            theirs = [(s.regions, s.target_offset, s.size) for s in segments]
            with _translated():  # NIXL merges pieces that are adjacent on both sides
                request = agent.createXferReq(
                    transport.nixl.NIXL_WRITE,
                    self._pieces(transport.allocation, transport.pool.spec, ours, sources),
                    self._pieces(self._allocation, self._target, theirs, targets),
                    self._remote,
                )
            after.wait()
            size_bytes = len(sources) * sum(
                len(segment.regions) * segment.size for segment in segments
            )
            self._write(request, transport.timeout_s + size_bytes / _SLOWEST_BYTES_PER_S)

        return send

    def close(self) -> None:
        self._transport.forget(self._remote)

    def _pieces(
        self,
        allocation: tuple[Any, ...],
        spec: PoolSpec,
        parts: list[tuple[range, int, int]],
        blocks: NDArray[np.uint64],
    ) -> Any:
        base, on_gpu, device = allocation
        tables = []
        for regions, offset, size in parts:
            for region in regions:
                table = np.empty((len(blocks), 3), np.uint64)
                start = base + spec.region_starts[region] + offset
                table[:, 0] = start + blocks * spec.regions[region].block_bytes
                table[:, 1:] = size, device
                tables.append(table)
        kind = self._transport.kind(on_gpu)
        return self._transport.nixl.nixlXferDList(kind, np.concatenate(tables))

    def _write(self, request: int, timeout_s: float) -> None:
        with self._judged(request):
            self._transport.agent.postXferReq(request)
        if not self._ends_within(request, timeout_s):
            # A write to a stopped peer neither fails nor ends, and it cannot be taken back.
            message = f"a write has not ended in {timeout_s:.0f} s"
            raise TransferTimeoutError(message, wait=partial(self._outwait, request))

    def _outwait(self, request: int) -> None:
        try:
            self._ends_within(request, float("inf"))
        except TransferTimeoutError as error:
            error.wait()
        except TransferError:
            return

    def _ends_within(self, request: int, timeout_s: float) -> bool:
        """NIXL has nothing to wait on, so this polls: often at first, then less and less."""
        agent, started_s = self._transport.agent, time.monotonic()
        with self._judged(request):
            while agent.getXferStatus(request) == self._transport.nixl.NIXL_IN_PROG:
                if (waited_s := time.monotonic() - started_s) > timeout_s:
                    return False
                time.sleep(min(waited_s / 16, 0.1))
        agent.releaseXferReq(request)
        return True

    @contextmanager
    def _judged(self, request: int) -> Iterator[None]:
        """Only the failure of the whole endpoint shows that none of a request's pieces is left."""
        nixl = self._transport.nixl
        try:
            yield
        # The second is what other requests get once NIXL has dropped a peer for the first.
        except (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError) as error:
            self._transport.agent.releaseXferReq(request)
            raise TransferError(f"NIXL: {error}") from error
        except Exception as error:
            raise TransferTimeoutError(f"NIXL: {error}", wait=Event().wait) from error


def _bus_id(device: torch.device) -> str:
    card: Any = torch.cuda.get_device_properties(device)
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"

"""`baton bench transfer`: each transport's rate beside a bare copy over the same link."""

import asyncio
import random
import secrets
import socket
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from baton.core.errors import BatonError
from baton.core.kv_transfer import PoolHandle
from baton.core.messages import RegisterPool
from baton.core.pool_spec import LayerRegion, PoolSpec
from baton.core.settings import Device, TransferProtocol, TransferSettings
from baton.kernels.events import record_event
from baton.wire import codec
from baton.worker.device_selection import choose_device
from baton_cli.bench.entrypoints.transfer_receiver import GRANT
from baton_cli.bench.harness import Report, column, make_table, running_child
from baton_cli.bench.settings import PoolSettings
from transfer import transports
from transfer.errors import TransferError
from transfer.mapped import MappedChannel
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.probe import TransportProbe
from transfer.transport import TransportConfig

BLOCK_BYTES = (16 << 10, 64 << 10, 512 << 10)
LAYER_BYTES = 32 << 20  # Llama-3.1-8B's, for 8,192 tokens
DEFAULT_MIB = {Device.CUDA: 1024, Device.CPU: 256}
WARM_RUNS, TIMED_RUNS = 2, 9

TimedCopy = Callable[[], float]  # moves the bytes once, and returns the milliseconds


@dataclass(frozen=True)
class TransferRate:
    """One transport's rate on scattered blocks, and that of a bare copy over the same link."""

    transport: str = column("Transport")
    block_bytes: int = column("Block", lambda size: f"{size >> 10} KiB")
    size_bytes: int = column("Moved", lambda size: f"{size >> 20:,} MiB")
    gb_per_s: float = column("Scattered, GB/s", "{:,.4g}")
    bare_gb_per_s: float = column("Bare copy, GB/s", "{:,.4g}")
    share: float = column("Share", "{:.2f}")


def run(transfer: TransferSettings, pools: PoolSettings) -> Report:
    device, protocol = choose_device(pools.device), transfer.cache_transfer_protocol
    config = TransportConfig(device, secrets.token_hex(), rdma_devices=transfer.rdma_devices)
    wanted_bytes = (pools.size_mib or DEFAULT_MIB[device]) << 20

    def measure(block_bytes: int) -> list[TransferRate]:
        print(f"Timing blocks of {block_bytes >> 10} KiB", file=sys.stderr)
        with TemporaryDirectory(prefix="baton-") as own, TemporaryDirectory(dir=own) as other:
            sender = _Sender(config, protocol, wanted_bytes, block_bytes, Path(own))
            return asyncio.run(sender.measure(Path(other)))

    try:
        rates = [rate for block_bytes in BLOCK_BYTES for rate in measure(block_bytes)]
    except TransferError as error:
        raise BatonError(f"a transfer failed: {error}") from error
    rates.sort(key=lambda rate: rate.transport)
    has_rdma = any(rate.transport == "rdma" for rate in rates)
    caption = "The bare copy of rdma is the messager on adjacent blocks" if has_rdma else ""
    return Report({"rows": rates}, [make_table(rates, "To another process on this host", caption)])


class _Sender:
    """Writes from a pool here into an equal one in the receiver. A run sends half of its blocks."""

    def __init__(
        self,
        config: TransportConfig,
        protocol: TransferProtocol,
        wanted_bytes: int,
        block_bytes: int,
        folder: Path,
    ) -> None:
        self._blocks = min(wanted_bytes, LAYER_BYTES) // block_bytes
        layers = wanted_bytes // (self._blocks * block_bytes)
        self._block_bytes, self._size_bytes = block_bytes, layers * self._blocks * block_bytes
        regions = tuple(LayerRegion(layer, 0, 1, block_bytes) for layer in range(layers))
        self._config, self._protocol = config, protocol
        self._pool = allocate(PoolSpec(2 * self._blocks + 1, regions), config.device, folder)
        self._pool.data.random_()
        self._transports = transports.start(protocol, self._pool, config)
        self._messager = CacheMessager(self._pool, self._transports)

    async def measure(self, receiver_folder: Path) -> list[TransferRate]:
        """Starts the receiver, and returns each transport's rate."""
        arguments = self._pool.spec, self._config, self._protocol, receiver_folder, self._size_bytes
        async with running_child("transfer_receiver", *arguments) as receiver:
            registration_hex, bare_port = await receiver.receive(tuple[str, int])
            [registration] = codec.decode(bytes.fromhex(registration_hex))
            assert isinstance(registration, RegisterPool)
            return [self._rate(name, registration.pool[0], bare_port) for name in self._transports]

    def _rate(self, name: str, pool: PoolHandle, bare_port: int) -> TransferRate:
        with (
            closing(TransportProbe(self._messager, pool, name)) as probe,
            self._bare_copy(name, pool, bare_port, probe) as bare,
        ):
            everything = list(range(2 * self._blocks))
            probe.send(everything, everything, GRANT)  # pages are mapped at first use
            # Alternate, so that noise affects both alike.
            runs = [(self._time_scattered_ms(probe), bare()) for _ in range(WARM_RUNS + TIMED_RUNS)]
        times_ms = map(statistics.median, zip(*runs[WARM_RUNS:], strict=True))
        rate, limit = (self._size_bytes / ms / 1e6 for ms in times_ms)
        return TransferRate(name, self._block_bytes, self._size_bytes, rate, limit, rate / limit)

    def _time_scattered_ms(self, probe: TransportProbe) -> float:
        sources, targets = (random.sample(range(2 * self._blocks), self._blocks) for _ in range(2))
        return probe.send(sources, targets, GRANT).layers[-1].sent_ms

    @contextmanager
    def _bare_copy(
        self, name: str, pool: PoolHandle, port: int, probe: TransportProbe
    ) -> Iterator[TimedCopy]:
        """Gives the simplest copy of as many bytes over the link of the transport `name`."""
        if name == "tcp":
            data = self._pool.data[: self._size_bytes].cpu()
            with socket.create_connection((self._config.host, port)) as connection:
                yield _timed(data.device, lambda: _send_and_await_ack(connection, data))
        elif name == "rdma":  # adjacent blocks go as one write for each layer
            run = list(range(self._blocks))
            yield lambda: probe.send(run, run, GRANT).layers[-1].sent_ms
        else:
            [address] = (each.data for each in pool.addresses if each.transport == name)
            with closing(self._transports[name].open(address, pool.spec)) as channel:
                assert isinstance(channel, MappedChannel)  # the receiver's pool is mapped here
                pair = channel.target.data[: self._size_bytes], self._pool.data[: self._size_bytes]
                yield _timed(channel.target.data.device, lambda: _copy(*pair))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.is_cuda:
        target.copy_(source)
    else:  # one memcpy on one thread, as in the shm transport
        np.copyto(target.numpy(), source.numpy())


def _send_and_await_ack(connection: socket.socket, data: torch.Tensor) -> None:
    connection.sendall(data.numpy().data)
    connection.recv(1)


def _timed(device: torch.device, work: Callable[[], None]) -> TimedCopy:
    def run() -> float:
        start = record_event(device)
        work()
        return record_event(device).ms_since(start)

    return run

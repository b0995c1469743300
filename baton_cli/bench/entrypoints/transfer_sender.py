"""Times the cache messager on scattered blocks, and a bare copy of as many bytes beside it."""

import asyncio
import logging
import random
import secrets
import socket
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from baton.core.errors import BatonError
from baton.core.kv_transfer import PoolHandle
from baton.core.messages import RegisterPool
from baton.core.pool_spec import LayerRegion, PoolSpec
from baton.core.settings import Device
from baton.kernels.events import record_event
from baton.wire import codec
from baton.worker.device_selection import choose_device
from baton_cli.bench.entrypoints.transfer_receiver import GRANT
from baton_cli.bench.harness import running_child
from baton_cli.bench.specs import TransferRate, TransferReceiverSpec, TransferSenderSpec
from baton_cli.launch.child_process import ParentPipe, run_child
from transfer import transports
from transfer.errors import TransferError
from transfer.mapped import MappedChannel
from transfer.messager import CacheMessager
from transfer.pool import Pool, allocate
from transfer.probe import TransportProbe
from transfer.transport import Transport, TransportConfig

BLOCK_BYTES = (16 << 10, 64 << 10, 512 << 10)
LAYER_BYTES = 32 << 20  # Llama-3.1-8B's, for 8,192 tokens
DEFAULT_MIB = {Device.CUDA: 1024, Device.CPU: 256}
WARM_RUNS, TIMED_RUNS = 2, 9

TimedCopy = Callable[[], float]  # moves the bytes once, and returns the milliseconds


class _Sender:
    """Writes from a pool here into an equal one in the receiver. A run sends half of its blocks."""

    def __init__(self, spec: TransferSenderSpec, block_bytes: int, folder: Path) -> None:
        wanted_bytes = (spec.size_mib or DEFAULT_MIB[spec.device]) << 20
        self._blocks = min(wanted_bytes, LAYER_BYTES) // block_bytes
        layers = wanted_bytes // (self._blocks * block_bytes)
        self._block_bytes, self._size_bytes = block_bytes, layers * self._blocks * block_bytes
        regions = tuple(LayerRegion(layer, 0, 1, block_bytes) for layer in range(layers))
        pool_spec = PoolSpec(2 * self._blocks + 1, regions)
        self._config = TransportConfig(
            spec.device, secrets.token_hex(), rdma_devices=spec.transfer.rdma_devices
        )
        (folder / "receiver").mkdir()
        self.receiver_spec = TransferReceiverSpec(
            spec, pool_spec, self._size_bytes, self._config.token, folder / "receiver"
        )
        self._pool = allocate(pool_spec, spec.device, folder)
        self._pool.data.random_()
        self._transports = transports.start(
            spec.transfer.cache_transfer_protocol, self._pool, self._config
        )
        self._messager = CacheMessager(self._pool, self._transports)

    def measure(self, registration_hex: str, bare_port: int) -> Iterator[TransferRate]:
        """Yields each transport's rate, given the receiver's encoded `RegisterPool` and port."""
        [registration] = codec.decode(bytes.fromhex(registration_hex))
        assert isinstance(registration, RegisterPool)
        for name in self._transports:
            with (
                closing(TransportProbe(self._messager, registration.pool[0], name)) as probe,
                self._bare_copy(name, registration.pool[0], bare_port, probe) as bare,
            ):
                everything = list(range(2 * self._blocks))
                probe.send(everything, everything, GRANT)  # pages are mapped at first use
                # Alternate, so that noise affects both alike.
                runs = [
                    (self._time_scattered_ms(probe), bare()) for _ in range(WARM_RUNS + TIMED_RUNS)
                ]
            times_ms = map(statistics.median, zip(*runs[WARM_RUNS:], strict=True))
            rate, bare_rate = (self._size_bytes / ms / 1e6 for ms in times_ms)
            yield TransferRate(
                name, self._block_bytes, self._size_bytes, rate, bare_rate, rate / bare_rate
            )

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
            with _mapping(self._transports[name], pool, name) as target:
                pair = target.data[: self._size_bytes], self._pool.data[: self._size_bytes]
                yield _timed(target.data.device, lambda: _copy(*pair))


@contextmanager
def _mapping(transport: Transport, pool: PoolHandle, name: str) -> Iterator[Pool]:
    """Maps the receiver's pool into this process."""
    [address] = (address.data for address in pool.addresses if address.transport == name)
    with closing(transport.open(address, pool.spec)) as channel:
        assert isinstance(channel, MappedChannel)
        yield channel.target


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


async def _measure_rates(spec: TransferSenderSpec, block_bytes: int) -> list[TransferRate]:
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        sender = _Sender(spec, block_bytes, Path(folder))
        module = "baton_cli.bench.entrypoints.transfer_receiver"
        async with running_child(module, sender.receiver_spec) as receiver:
            try:
                return list(sender.measure(*await receiver.receive(tuple[str, int])))
            except TransferError as error:
                raise BatonError(f"a transfer failed: {error}") from error


def main(parent: ParentPipe) -> None:
    spec = parent.receive(TransferSenderSpec)
    parent.exit_with_parent()
    logging.getLogger("transfer").setLevel(logging.WARNING)
    spec = replace(spec, device=choose_device(spec.device))
    parent.send([rate for size in BLOCK_BYTES for rate in asyncio.run(_measure_rates(spec, size))])


if __name__ == "__main__":
    run_child(main)

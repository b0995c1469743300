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
from baton_cli.bench.entrypoints.transfer_receiver import GRANT
from baton_cli.bench.specs import SinkAddress, SinkSpec, TransferBench, TransferRate
from baton_cli.launch.child_process import ChildProcess, ParentPipe, run_child
from baton_cli.launch.entrypoints.probe import choose_device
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

Timed = Callable[[], float]  # moves the bytes once, and returns the milliseconds


class _Setup:
    """A pool here and its like in another process, each twice the size of what is sent."""

    def __init__(self, bench: TransferBench, block_bytes: int, folder: Path) -> None:
        wanted_bytes = (bench.size_mib or DEFAULT_MIB[bench.device]) << 20
        self._blocks = min(wanted_bytes, LAYER_BYTES) // block_bytes
        layers = wanted_bytes // (self._blocks * block_bytes)
        self._block_bytes, self._size_bytes = block_bytes, layers * self._blocks * block_bytes
        regions = tuple(LayerRegion(layer, 0, 1, block_bytes) for layer in range(layers))
        spec = PoolSpec(2 * self._blocks + 1, regions)
        self._site = site = TransportConfig(
            bench.device, secrets.token_hex(), rdma_devices=bench.transfer.rdma_devices
        )
        (folder / "sink").mkdir()
        self.sink = SinkSpec(bench, spec, self._size_bytes, site.token, folder / "sink")
        self._pool = allocate(spec, bench.device, folder)
        self._pool.data.random_()
        self._transports = transports.start(
            bench.transfer.cache_transfer_protocol, self._pool, site
        )
        self._messager = CacheMessager(self._pool, self._transports)

    def measure(self, far: SinkAddress) -> Iterator[TransferRate]:
        [offer] = codec.decode(bytes.fromhex(far.offer))
        assert isinstance(offer, RegisterPool)
        for name in self._transports:
            with (
                closing(TransportProbe(self._messager, offer.pool[0], name)) as route,
                self._bare(name, offer.pool[0], far, route) as bare,
            ):
                everything = list(range(2 * self._blocks))
                route.send(everything, everything, GRANT)  # pages are mapped at first use
                # In turns, so that both see the same machine.
                runs = [(self._scattered(route), bare()) for _ in range(WARM_RUNS + TIMED_RUNS)]
            times_ms = map(statistics.median, zip(*runs[WARM_RUNS:], strict=True))
            ours, theirs = (self._size_bytes / ms / 1e6 for ms in times_ms)
            yield TransferRate(name, self._block_bytes, self._size_bytes, ours, theirs)

    def _scattered(self, route: TransportProbe) -> float:
        sources, targets = (random.sample(range(2 * self._blocks), self._blocks) for _ in "st")
        return route.send(sources, targets, GRANT).layers[-1].sent_ms

    @contextmanager
    def _bare(
        self, name: str, pool: PoolHandle, far: SinkAddress, route: TransportProbe
    ) -> Iterator[Timed]:
        if name == "tcp":
            data = self._pool.data[: self._size_bytes].cpu()
            with socket.create_connection((self._site.host, far.bare_port)) as connection:
                yield _timed(data.device, lambda: _send_and_hear_back(connection, data))
        elif name == "rdma":  # adjacent blocks go as one write for each layer
            run = list(range(self._blocks))
            yield lambda: route.send(run, run, GRANT).layers[-1].sent_ms
        else:
            with _mapping(self._transports[name], pool, name) as target:
                pair = target.data[: self._size_bytes], self._pool.data[: self._size_bytes]
                yield _timed(target.data.device, lambda: _copy(*pair))


@contextmanager
def _mapping(transport: Transport, pool: PoolHandle, name: str) -> Iterator[Pool]:
    [address] = (address.data for address in pool.addresses if address.transport == name)
    with closing(transport.open(address, pool.spec)) as channel:
        assert isinstance(channel, MappedChannel)
        yield channel.target


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.is_cuda:
        target.copy_(source)
    else:
        np.copyto(target.numpy(), source.numpy())  # one memcpy on one thread, as a channel has


def _send_and_hear_back(connection: socket.socket, data: torch.Tensor) -> None:
    connection.sendall(data.numpy().data)
    connection.recv(1)


def _timed(device: torch.device, work: Callable[[], None]) -> Timed:
    def run() -> float:
        start = record_event(device)
        work()
        return record_event(device).ms_since(start)

    return run


async def _rates(bench: TransferBench, block_bytes: int) -> list[TransferRate]:
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        setup = _Setup(bench, block_bytes, Path(folder))
        child = await ChildProcess.start(
            "baton_cli.bench.entrypoints.transfer_receiver", "sink", setup.sink
        )
        try:
            return list(setup.measure(await child.receive(SinkAddress)))
        except TransferError as error:
            raise BatonError(f"a transfer failed: {error}") from error
        finally:
            await child.stop()


def main(parent: ParentPipe) -> None:
    bench = parent.receive(TransferBench)
    parent.exit_with_parent()
    logging.getLogger("transfer").setLevel(logging.WARNING)
    bench = replace(bench, device=choose_device(bench.device))
    parent.send([rate for size in BLOCK_BYTES for rate in asyncio.run(_rates(bench, size))])


if __name__ == "__main__":
    run_child(main)

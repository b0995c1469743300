"""A pool and its cache messager with no model, here or in another process."""

import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import torch
from numpy.lib.stride_tricks import as_strided

from baton.core.kv_transfer import ChannelOpened, KVTransfer
from baton.core.pool_spec import LayerRegion, PoolSpec
from baton.core.settings import Device
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.tcp.transport import TcpTransport
from transfer.transport import TransportConfig
from transfer.transports import TRANSPORTS

TOKEN = "secret"


def plain_pool(blocks, layers=3, first_head=0, heads=4, head_bytes=256):
    regions = (LayerRegion(layer, first_head, heads, head_bytes) for layer in range(layers))
    return PoolSpec(blocks, tuple(regions))


class Rank:
    """A pool of random bytes and its messager, which writes to one peer."""

    def reset(self, spec, transports, device="cpu", **config):
        """A new pool of random bytes. `transports` holds names, or maps names to classes."""
        self._folder = tempfile.TemporaryDirectory()
        self._pool = pool = allocate(spec, Device(device), Path(self._folder.name))
        self.scramble()
        config = TransportConfig(Device(device), **{"token": TOKEN} | config)
        kinds = TRANSPORTS | {"staged": lambda *given: TcpTransport(*given, staged=True)}
        if not isinstance(transports, dict):
            transports = {name.replace("staged", "tcp"): kinds[name] for name in transports}
        self._messager = CacheMessager(
            pool, {n: kind(pool, config) for n, kind in transports.items()}
        )
        self._events = SimpleQueue()
        return self._messager.handle

    def scramble(self):
        noise = torch.frombuffer(bytearray(os.urandom(len(self._pool.data))), dtype=torch.uint8)
        self._pool.data.copy_(noise)

    def regions(self):
        """A copy of the pool: for each region, [blocks, heads, head_bytes]."""
        spec, data = self._pool.spec, self._pool.data.cpu().numpy().copy()
        places = zip(spec.regions, spec.region_starts, spec.region_strides, strict=True)
        return [
            as_strided(
                data[start:], (spec.num_blocks, r.heads, r.head_bytes), (stride, r.head_bytes, 1)
            ).copy()
            for r, start, stride in places
        ]

    def allow(self, grant, blocks):
        self._messager.allow(grant, blocks)

    def forbid(self, grant):
        self._messager.forbid(grant)

    def open(self, handle):
        self._messager.open("peer", handle, self._events.put)

    def close(self):
        self._messager.close("peer")

    def send_blocks(self, sources, targets, grants=None, layers=None, group_sizes=()):
        """Starts a transfer, with this many layers written already: by default, all."""
        self._hook = self._messager.send_blocks(
            [KVTransfer(1, "peer", sources, targets, grants or (1,) * len(targets), group_sizes)]
        )
        self._hook.started()
        self.written(range(self._pool.spec.layers if layers is None else layers))

    def send_after_scramble(self, sources, targets):
        """Starts a transfer whose blocks are filled only while its sender waits for them."""
        transfer = KVTransfer(1, "peer", sources, targets, (1,) * len(targets))
        self._messager.send_filled(transfer, self.scramble)

    def written(self, layers):
        for layer in layers:
            self._hook.written(layer)

    def next_event(self, timeout_s=120):
        return self._events.get(timeout=timeout_s)

    def outcome(self):
        while isinstance(event := self.next_event(), ChannelOpened):
            pass
        return event


class RemoteRank:
    """A `Rank` in a process of its own, which `prefix` may put into a network namespace."""

    def __init__(self, *prefix):
        self._pipe, theirs = Pipe()
        command = [*prefix, sys.executable, "-m", __name__, str(theirs.fileno())]
        clean = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd=root, env=clean)
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def __getattr__(self, method):
        def call(*arguments, **options):
            self._pipe.send((method, arguments, options))
            return self._pipe.recv()

        return call


if __name__ == "__main__":
    rank, pipe = Rank(), Connection(int(sys.argv[1]))
    while True:
        method, arguments, options = pipe.recv()
        pipe.send(getattr(rank, method)(*arguments, **options))

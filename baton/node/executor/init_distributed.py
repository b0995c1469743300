"""Joins a rank to the others of its node: a line to rank 0, and a process group."""

from dataclasses import fields
from datetime import timedelta
from functools import partial
from importlib.metadata import version

from baton.checkpoint.identity import checkpoint_settings
from baton.core.addresses import LOOPBACK
from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import WeightsInfo
from baton.core.node import ProcessId
from baton.core.settings import DistributedBackend
from baton.distributed import process_group
from baton.distributed.rendezvous import Rendezvous
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.node.executor.channel import WorkerChannel
from baton.node.executor.executor import RemoteWorker
from baton.node.spec import NodeSpec

# Of one collective call. At the start, another rank may be reading its weights from a slow disk.
_TIMEOUT = timedelta(minutes=30)
_MAY_DIFFER = ("gpu_memory_utilization", "mm_processor_cache_gb")


def lead(node: NodeSpec) -> tuple[TensorParallelGroup, list[RemoteWorker], list[ProcessId]]:
    if node.engine.tensor_parallel_size == 1:
        return TensorParallelGroup(), [], []
    store = process_group.open_store(
        node.master_addr.host if node.master_addr else LOOPBACK, _TIMEOUT
    )
    others = _muster(node).lead(node.engine.tensor_parallel_size, store.port)
    followers = [RemoteWorker(line) for line, _ in others]
    return _group(node, 0, store), followers, [process for _, process in others]


def follow(node: NodeSpec, rank: int) -> tuple[TensorParallelGroup, WorkerChannel]:
    line, port = _muster(node).follow(rank)
    host = node.master_addr.advertised_host if node.master_addr else LOOPBACK
    return _group(node, rank, process_group.connect_to_store(host, port, _TIMEOUT)), line


def _muster(node: NodeSpec) -> Rendezvous:
    terms = {
        "Baton's version": version("baton-serve"),
        **{
            f"--{field.name.replace('_', '-')}": str(getattr(node.engine, field.name))
            for field in fields(node.engine)
            if field.name not in _MAY_DIFFER
        },
        "--nnodes": str(node.engine.tensor_parallel_size // len(node.environments)),
        "--load-format": node.load_format,
        # The weights are compared once they have been hashed, which happens while they load.
        "the checkpoint's config": Checkpoint(settings=checkpoint_settings(node.config)).id(
            WeightsInfo()
        ),
    }
    return Rendezvous(
        node.id, node.master_addr or node.folder / "crew", node.credentials.token, terms
    )


def _group(node: NodeSpec, rank: int, store: process_group.Store) -> TensorParallelGroup:
    shard, gloo_host = node.engine.shard(rank), None
    if node.engine.distributed_backend is DistributedBackend.GLOO:
        gloo_host = node.endpoint.advertised_host if node.master_addr else LOOPBACK
    connect = partial(
        process_group.create_backend, store, rank=rank, world_size=shard.size, gloo_host=gloo_host
    )
    group = TensorParallelGroup(shard, connect)
    group.connect()
    return group

"""Joins a rank to the others of its node: a line to rank 0, and a process group."""

from dataclasses import fields
from datetime import timedelta
from functools import partial
from importlib.metadata import version

from baton.checkpoint.identity import settings_of
from baton.core.addresses import LOOPBACK
from baton.core.checkpoint import Checkpoint
from baton.core.node import ProcessId
from baton.core.regime import Weights
from baton.core.settings import DistributedBackend
from baton.models.group import Group
from baton.node.crew.leader import Follower
from baton.node.crew.line import Line
from baton.node.crew.muster import Muster
from baton.sharing import backends
from baton_cli.children.specs import NodeSpec

# Of one collective call. At the start, another rank may be reading its weights from a slow disk.
_TIMEOUT = timedelta(minutes=30)
_MAY_DIFFER = ("gpu_memory_utilization", "mm_processor_cache_gb")


def lead(node: NodeSpec) -> tuple[Group, list[Follower], list[ProcessId]]:
    if node.engine.tensor_parallel_size == 1:
        return Group(), [], []
    store = backends.open_store(node.meeting.host if node.meeting else LOOPBACK, _TIMEOUT)
    others = _muster(node).lead(node.engine.tensor_parallel_size, store.port)
    followers = [Follower(line) for line, _ in others]
    return _group(node, 0, store), followers, [process for _, process in others]


def follow(node: NodeSpec, rank: int) -> tuple[Group, Line]:
    line, port = _muster(node).follow(rank)
    host = node.meeting.advertised_host if node.meeting else LOOPBACK
    return _group(node, rank, backends.reach_store(host, port, _TIMEOUT)), line


def _muster(node: NodeSpec) -> Muster:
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
        "the checkpoint's config": Checkpoint(settings=settings_of(node.config)).id(Weights()),
    }
    return Muster(node.id, node.meeting or node.folder / "crew", node.credentials.token, terms)


def _group(node: NodeSpec, rank: int, store: backends.Store) -> Group:
    shard, gloo_host = node.engine.shard(rank), None
    if node.engine.distributed_backend is DistributedBackend.GLOO:
        gloo_host = node.endpoint.advertised_host if node.meeting else LOOPBACK
    connect = partial(backends.connect, store, rank=rank, size=shard.size, gloo_host=gloo_host)
    group = Group(shard, connect)
    group.connect()
    return group

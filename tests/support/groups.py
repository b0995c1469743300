"""The ranks of one group, as threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

from baton.core.addresses import LOOPBACK
from baton.core.shard import Shard
from baton.models.group import Group
from baton.sharing import backends

TIMEOUT = timedelta(seconds=120)


def on_each_rank(size, work, divides_experts=False):
    """Calls `work` with each rank's group, joined by gloo. Returns the results."""
    master = backends.open_store(LOOPBACK, TIMEOUT)

    def run(rank):
        store = backends.reach_store(LOOPBACK, master.port, TIMEOUT)
        connect = partial(backends.connect, store, rank=rank, size=size, gloo_host=LOOPBACK)
        group = Group(Shard(rank, size, divides_experts), connect)
        group.connect()
        return work(group)

    with ThreadPoolExecutor(size) as ranks:
        return list(ranks.map(run, range(size)))

"""Starts the rank processes that a node has on this host."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from baton.core.node import ProcessId
from baton.node.process import RunningRanks
from baton.node.spec import RankSpec
from baton.node.waiting import until_all
from baton.telemetry.processes import identify_process
from baton_cli.launch.child_process import ChildProcess

_ENTRYPOINT = "baton_cli.launch.entrypoints.rank"
_MAX_FOLDER_BYTES = 80  # a Unix socket's path is limited to about 100


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """Makes the folder for the Unix sockets between a node's front process and its ranks."""
    parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _MAX_FOLDER_BYTES else None
    return tempfile.TemporaryDirectory(prefix="baton-", dir=parent, ignore_cleanup_errors=True)


@asynccontextmanager
async def start_ranks(
    spec: RankSpec, on_start: Callable[[ProcessId], None] = lambda _: None
) -> AsyncIterator[RunningRanks]:
    """Starts the ranks from `spec.rank` on, and enters once they have all loaded the model."""
    ranks: list[ChildProcess] = []
    try:
        for rank, environment in enumerate(spec.node.environments, spec.rank):
            name, rank_spec = f"{spec.node.id} rank {rank}", replace(spec, rank=rank)
            ranks.append(await ChildProcess.start(_ENTRYPOINT, name, rank_spec, environment))
            on_start(identify_process(ranks[-1].pid))
        digests = [asyncio.ensure_future(rank.receive(str)) for rank in ranks]
        await until_all(*digests)
        # The first rank ends whenever another does, so only it needs watching.
        yield RunningRanks(digests[0].result(), partial(ranks[0].receive, bool))
    finally:
        await asyncio.gather(*(rank.stop() for rank in ranks))

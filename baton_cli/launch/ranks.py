"""The rank processes that a node has on this host."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from baton.core.node import ProcessId
from baton.node.spec import RankSpec
from baton.telemetry.processes import identify_process
from baton_cli.launch.child_process import ChildProcess


@asynccontextmanager
async def started(
    spec: RankSpec, announce: Callable[[ProcessId], None]
) -> AsyncIterator[tuple[ChildProcess, str]]:
    """Starts the ranks, and enters once they all serve.

    It gives the first rank, which ends whenever another does, and the digest of the node's weights.
    """
    node, ranks = spec.node, list[ChildProcess]()
    try:
        for rank, environment in enumerate(node.environments, spec.rank):
            name = f"{node.id} rank {rank}"
            ranks.append(
                await ChildProcess.start(
                    "baton_cli.launch.entrypoints.rank", name, replace(spec, rank=rank), environment
                )
            )
            announce(identify_process(ranks[-1].pid))
        digests = [asyncio.ensure_future(rank.receive(str)) for rank in ranks]
        await until_all(*digests)
        yield ranks[0], digests[0].result()
    finally:
        await asyncio.gather(*(rank.stop() for rank in ranks))


async def until_first(*waits: Awaitable[object]) -> None:
    async with _as_they_end(waits) as endings:
        await next(endings)


async def until_all(*waits: Awaitable[object]) -> None:
    """Or until one fails, with its error. Later errors are often only its echoes."""
    async with _as_they_end(waits) as endings:
        for ending in endings:
            await ending


@asynccontextmanager
async def _as_they_end(
    waits: Sequence[Awaitable[object]],
) -> AsyncIterator[Iterator[Awaitable[object]]]:
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        yield asyncio.as_completed(tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

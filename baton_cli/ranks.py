"""The rank processes that a node has on this host."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from baton.core.node import ProcessId
from baton.telemetry.processes import identify
from baton_cli.children.pipes import Child
from baton_cli.children.specs import RankSpec


@asynccontextmanager
async def started(spec: RankSpec, announce: Callable[[ProcessId], None]) -> AsyncIterator[Child]:
    """Enters once they all serve, with the first. It ends whenever another rank does."""
    node, ranks = spec.node, list[Child]()
    try:
        for rank, environment in enumerate(node.environments, spec.rank):
            name = f"{node.id} rank {rank}"
            ranks.append(await Child.start("rank", name, replace(spec, rank=rank), environment))
            announce(identify(ranks[-1].pid))
        await until_all(*(rank.report(bool) for rank in ranks))
        yield ranks[0]
    finally:
        await asyncio.gather(*(rank.stop() for rank in ranks))


async def until_first(*waits: Awaitable[object]) -> None:
    await _until(waits, asyncio.FIRST_COMPLETED)


async def until_all(*waits: Awaitable[object]) -> None:
    """Or until one fails, with its error."""
    await _until(waits, asyncio.FIRST_EXCEPTION)


async def _until(waits: Sequence[Awaitable[object]], return_when: str) -> None:
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=return_when)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

"""`baton status`: a cluster's nodes, queues, blocks, rates and cache hits."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from pydantic import BaseModel, ValidationError
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from baton.core.cache_sources import CacheSource
from baton.core.errors import BatonError
from baton.core.node import BlockCounts

INTERVAL_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_LABELS = ("Node", "Role", "State", "Address")
_FIGURES = ("Running", "Waiting", "Free", "Cached", "Held", "Quarantined", "Tokens/s", "Busy")
_PIPE_WIDTH = 200  # for a file or a pipe, where nothing should be cut


class _Node(BaseModel):
    id: str
    incarnation: str
    role: str
    state: str
    mismatch: str | None
    address: str
    running: int
    waiting: int
    blocks: BlockCounts
    computed_tokens: int
    busy_s: float


class _Cache(BaseModel):
    tokens: dict[str, int]
    misses: dict[str, int]


class _Cluster(BaseModel):
    model: str
    state: str
    queued: int
    cache: _Cache
    nodes: list[_Node]


class _Snapshot(NamedTuple):
    cluster: _Cluster
    at_s: float


def show(url: str, admin_key: str | None, watch: bool) -> None:
    """Prints the table once, or every second. Rates are differences between two snapshots."""
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    with suppress(KeyboardInterrupt):
        asyncio.run(_show(f"{url}/cluster", admin_key, watch))


async def _show(url: str, admin_key: str | None, watch: bool) -> None:
    console = Console() if Console().is_terminal else Console(width=_PIPE_WIDTH)
    headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
    async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT) as http:
        last = await _fetch(http, url)

        async def next_view() -> RenderableType:
            nonlocal last
            await asyncio.sleep(INTERVAL_S)
            before, last = last, await _fetch(http, url)
            return _render(before, last)

        if not watch:
            console.print(await next_view())
            return
        with Live(console=console, auto_refresh=False) as live:
            while True:
                try:
                    view = await next_view()
                except BatonError as error:  # the router may come back
                    view = Text(str(error), "red")
                if console.is_terminal:
                    live.update(view, refresh=True)
                else:
                    console.print(view)


async def _fetch(http: aiohttp.ClientSession, url: str) -> _Snapshot:
    try:
        async with http.get(url) as response:
            if response.status in (401, 403):
                raise BatonError(f"{url} is for operators; give the router's --admin-key")
            return _Snapshot(_Cluster.model_validate_json(await response.read()), time.monotonic())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BatonError(f"cannot reach {url}: {str(error) or 'no answer'}; see --url") from error
    except ValidationError as error:
        raise BatonError(f"{url} is not a Baton router's; see --url") from error


def _render(before: _Snapshot, now: _Snapshot) -> RenderableType:
    cluster, elapsed_s = now.cluster, now.at_s - before.at_s
    earlier = {node.incarnation: node for node in before.cluster.nodes}
    table = Table(*_LABELS, *(Column(name, justify="right") for name in _FIGURES), box=None)
    for node in cluster.nodes:
        blocks, then = node.blocks, earlier.get(node.incarnation, node)
        counts = blocks.free, blocks.cached, blocks.held, blocks.quarantined
        table.add_row(
            *map(Text, (node.id, node.role)),
            Text(node.state, "green" if node.state == "ready" else "yellow"),
            Text(node.address),
            *(f"{count:,}" for count in (node.running, node.waiting, *counts)),
            f"{(node.computed_tokens - then.computed_tokens) / elapsed_s:,.0f}",
            f"{min((node.busy_s - then.busy_s) / elapsed_s, 1):.0%}",
        )
    title = Text(f"{cluster.model}: {cluster.state}, {cluster.queued:,} queued")
    mismatches = [
        Text(f"{node.id} has another checkpoint: {node.mismatch}", "yellow")
        for node in cluster.nodes
        if node.mismatch
    ]
    return Group(title, table, *mismatches, *map(Text, _cache_lines(cluster.cache)))


def _cache_lines(cache: _Cache) -> list[str]:
    """Describes the router's prompts since it started, if it has had any."""
    if not (total := sum(cache.tokens.values())):
        return []
    hits = {name: count for name, count in cache.tokens.items() if name != CacheSource.COMPUTED}
    shares = ", ".join(f"{name} {count / total:.1%}" for name, count in hits.items())
    misses = ", ".join(f"{reason} {count:,}" for reason, count in cache.misses.items())
    return [
        f"Cache hits: {sum(hits.values()) / total:.1%} of {total:,} prompt tokens ({shares})",
        f"Cache misses: {misses}",
    ]

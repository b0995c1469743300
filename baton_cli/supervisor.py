"""Watches the processes of a cluster on this host, and tells its router which nodes there are."""

import asyncio
import logging
from typing import NoReturn

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton_cli.children.pipes import Child

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self) -> None:
        self._followers: dict[Child, asyncio.Task[None]] = {}
        self._news: asyncio.Queue[tuple[Child, object]] = asyncio.Queue()  # reports and deaths
        self._roles: dict[Child, NodeRole] = {}
        self._addresses: dict[Child, str] = {}
        self.max_model_len = 0

    def add_node(self, front: Child, role: NodeRole) -> None:
        self._roles[front] = role
        self._followers[front] = asyncio.create_task(self._follow(front))

    def add_router(self, router: Child) -> None:
        self._router = router
        self._followers[router] = asyncio.create_task(self._follow(router))

    async def until_ready(self) -> None:
        """Until then, any death is the end: the cluster would not be the one asked for."""
        while not self.max_model_len:
            match await self._news.get():
                case _, BatonError() as error:
                    raise error
                case _, int(max_model_len):
                    self.max_model_len = max_model_len
                case front, str(address):
                    self._addresses[front] = address
                    if len(self._addresses) == len(self._roles):
                        self._router.tell(list(self._addresses.values()))

    async def supervise(self) -> NoReturn:
        """Goes on for as long as requests can be served."""
        while True:
            child, news = await self._news.get()
            if not isinstance(news, BatonError):
                continue
            if not self._roles.pop(child, None) or set(self._roles.values()) <= {NodeRole.PREFILL}:
                raise news
            log.error("%s; going on without it", news)
            del self._addresses[child]
            self._router.tell(list(self._addresses.values()))

    async def stop(self) -> None:
        for follower in self._followers.values():
            follower.cancel()
        # Callers go before those they call, or they would report them as lost.
        for roles in ((None,), (NodeRole.DECODE, NodeRole.MIXED), (NodeRole.PREFILL,)):
            await asyncio.gather(
                *(c.stop() for c in self._followers if self._roles.get(c) in roles)
            )

    async def _follow(self, child: Child) -> None:
        try:
            while True:
                self._news.put_nowait((child, await child.report(object)))
        except BatonError as error:
            self._news.put_nowait((child, error))

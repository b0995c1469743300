"""Redis's name moves to a new primary, and the old one stays up as a replica."""

import asyncio
import socket
from contextlib import aclosing
from urllib.parse import urlsplit

import pytest
from redis import Redis

from baton.registry import in_redis
from baton.registry.base import LockName, MemberKind
from baton.registry.in_redis import RedisRegistry
from tests.support.hosts import PASSWORD, RedisServer

pytestmark = [pytest.mark.model, pytest.mark.timeout(30)]

NAME = "redis.invalid"
URL = f"rediss://:{PASSWORD}@{NAME}:6379/0?ssl_cert_reqs=none&ssl_check_hostname=false"


class Pair:
    def __init__(self, old, new):
        self.old, self.new, self.primary = old, new, old

    def fail_over(self):
        """The old one cannot log in to the new one, so it keeps the data that it had."""
        self.primary = self.new
        with Redis.from_url(self.old.url) as old:
            old.replicaof("127.0.0.1", urlsplit(self.new.url).port)


@pytest.fixture
def pair(tmp_path_factory, monkeypatch):
    def getaddrinfo(host, port, *more, **options):
        if host == NAME:
            host, port = "127.0.0.1", urlsplit(pair.primary.url).port
        return resolve(host, port, *more, **options)

    resolve, folder = socket.getaddrinfo, tmp_path_factory.mktemp
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(in_redis, "LEASE_RENEW_S", 0.02)
    monkeypatch.setattr(in_redis, "LEASE_S", 600)
    with RedisServer(folder("old")) as old, RedisServer(folder("new")) as new:
        yield (pair := Pair(old, new))


async def until(watch, addresses):
    async for leased in watch:
        if leased == addresses:
            return


def test_holders_and_watchers_move_to_the_new_primary(pair):
    async def run():
        async with (
            RedisRegistry.connect(URL, "ours") as node,
            RedisRegistry.connect(URL, "ours") as router,
            RedisRegistry.connect(pair.new.url, "ours") as newcomer,
            aclosing(router.watch(MemberKind.NODES)) as watch,
            asyncio.TaskGroup() as leases,
        ):
            first = leases.create_task(node.hold_lease(MemberKind.NODES, "a:1"))
            await until(watch, {"a:1"})
            pair.fail_over()
            second = leases.create_task(newcomer.hold_lease(MemberKind.NODES, "b:2"))
            await until(watch, {"a:1", "b:2"})
            first.cancel()
            second.cancel()

    asyncio.run(asyncio.wait_for(run(), 20))


def test_a_lock_is_taken_on_the_new_primary_whoever_held_it_on_the_old(pair):
    async def run():
        async with RedisRegistry.connect(URL, "ours") as registry:
            with Redis.from_url(pair.old.url) as old:
                old.set(f"baton:ours:{LockName.DESIRED_STATE}", "a router that has gone")
            pair.fail_over()
            async with registry.lock():
                with Redis.from_url(pair.new.url) as new:
                    assert new.exists(f"baton:ours:{LockName.DESIRED_STATE}")

    asyncio.run(run())

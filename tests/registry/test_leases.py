"""Leases, watches and leadership, in memory and in a real Redis."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
from redis import Redis

from baton.core.errors import BatonError
from baton.registry import in_redis
from baton.registry.base import MemberKind
from baton.registry.in_memory import MemoryRegistry
from baton.registry.in_redis import RedisRegistry
from tests.support.hosts import PASSWORD, RedisServer

pytestmark = [pytest.mark.model, pytest.mark.timeout(60)]


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


async def until(watch, addresses):
    async for leased in watch:
        if leased == addresses:
            return


@asynccontextmanager
async def holding(registry, address, members=MemberKind.NODES):
    lease = asyncio.create_task(registry.hold_lease(members, address))
    try:
        yield
    finally:
        lease.cancel()
        await asyncio.wait([lease])


async def see_members_come_and_go(registry):
    async with (
        holding(registry, "router:1", MemberKind.ROUTERS),
        holding(registry, "[::1]:1"),
        aclosing(registry.watch(MemberKind.NODES)) as watch,
    ):
        await until(watch, {"[::1]:1"})
        async with holding(registry, "b:2"):
            await until(watch, {"[::1]:1", "b:2"})
        assert await anext(watch) == {"[::1]:1"}


def test_members_come_and_go_in_memory():
    asyncio.run(see_members_come_and_go(MemoryRegistry()))


def test_redis_announces_them_at_once_and_keeps_clusters_apart(redis, monkeypatch):
    monkeypatch.setattr(in_redis, "LEASE_RENEW_S", 600)
    monkeypatch.setattr(in_redis, "LEASE_S", 600)

    async def run():
        async with (
            RedisRegistry.connect(redis.url, "ours") as ours,
            RedisRegistry.connect(redis.url, "theirs") as theirs,
            holding(theirs, "stranger:1"),
        ):
            await see_members_come_and_go(ours)

    asyncio.run(run())


def test_a_lease_that_is_not_renewed_lapses_beside_one_that_is(redis, monkeypatch):
    monkeypatch.setattr(in_redis, "LEASE_RENEW_S", 0.05)
    monkeypatch.setattr(in_redis, "LEASE_S", 2)

    async def run():
        async with (
            RedisRegistry.connect(redis.url, "ours") as registry,
            holding(registry, "alive:1"),
            aclosing(registry.watch(MemberKind.NODES)) as watch,
        ):
            await registry._renew("baton:ours:nodes", "dead:1")
            await until(watch, {"alive:1", "dead:1"})
            await until(watch, {"alive:1"})

    asyncio.run(run())


def test_only_leases_that_are_signed_with_the_token_are_seen(redis, monkeypatch, caplog):
    monkeypatch.setattr(in_redis, "LEASE_RENEW_S", 0.01)

    async def run():
        async with (
            RedisRegistry.connect(redis.url, "ours", "secret") as ours,
            RedisRegistry.connect(redis.url, "ours", "another") as theirs,
            aclosing(ours.watch(MemberKind.NODES)) as watch,
        ):
            await ours._renew("baton:ours:routers", "router:1")
            await theirs._renew("baton:ours:nodes", "stranger:1")
            with Redis.from_url(redis.url) as client:
                [routers] = client.zrange("baton:ours:routers", 0, -1)
                forged = [routers, routers.replace(b"router:1", b"moved:1"), b"bare:1", b"\xff"]
                client.zadd("baton:ours:nodes", dict.fromkeys(forged, float("inf")))
            assert await anext(watch) == set()
            async with holding(ours, "node:1"):
                assert await anext(watch) == {"node:1"}

    asyncio.run(run())
    assert caplog.text.count("ignoring the lease of") == 5
    assert "'stranger:1': it is not signed with this BATON_CLUSTER_TOKEN" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}-not"), "Redis refused us"),
        (lambda url: url.replace(f":{PASSWORD}@", ""), "Redis refused us"),
        (lambda url: url.partition("?")[0], "ssl_ca_certs"),
        (lambda url: url.replace("rediss", "https"), "must be like redis://"),
        (lambda url: f"{url}&colour=red", "must be like redis://"),
    ],
)
def test_a_url_that_cannot_work_is_an_error_that_hides_the_password(redis, spoil, words):
    async def run():
        async with RedisRegistry.connect(spoil(redis.url), "ours"):
            pass

    with pytest.raises(BatonError, match=words) as error:
        asyncio.run(run())
    assert PASSWORD not in str(error.value)


def test_a_holder_lets_go_at_whichever_moment_it_is_cancelled(redis):
    async def run():
        async with RedisRegistry.connect(redis.url, "ours") as registry:
            for turns in range(1, 30):
                await registry._now_s()  # connects
                lease = asyncio.create_task(registry.hold_lease(MemberKind.NODES, "a:1"))
                for _ in range(turns):
                    await asyncio.sleep(0)
                lease.cancel()
                await asyncio.wait([lease], timeout=10)
                assert lease.cancelled()

    asyncio.run(run())


def test_one_leads_at_a_time_and_another_takes_over_when_it_leaves(redis, monkeypatch):
    monkeypatch.setattr(in_redis, "LEASE_RENEW_S", 0.01)
    monkeypatch.setattr(in_redis, "LEASE_S", 600)

    async def run():
        async with (
            RedisRegistry.connect(redis.url, "ours") as one,
            RedisRegistry.connect(redis.url, "ours") as other,
            aclosing(other.watch_leadership()) as second,
        ):
            async with aclosing(one.watch_leadership()) as first:
                assert (await anext(first), await anext(second)) == (True, False)
            assert await anext(second)
            redis.stop()
            assert not await anext(second)
            redis.start()

    asyncio.run(run())

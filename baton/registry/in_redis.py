"""The registry of a cluster across hosts.

Leases are a sorted set of addresses, scored by when they expire on Redis's own clock. A channel of
the same name tells watchers when to read it again. Renewing a lease is the same as taking it, so a
Redis that was wiped fills up again by itself.

A router authenticates with the cluster token to the addresses that it reads. So each lease is
signed with that token, and whoever can only write to Redis cannot add an address.

After a failover the old primary keeps its connections open, and answers writes with READONLY. So
any error reply closes its connection, and the next command resolves the name again.
"""

import asyncio
import hmac
import logging
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import NoReturn, Self

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from baton.core.errors import BatonError, RequestError
from baton.core.liveness import LEASE_RENEW_S, LEASE_S
from baton.registry.base import LockedError, LockName, MemberKind, Registry

log = logging.getLogger(__name__)

TIMEOUT_S = 3.0

# Takes or renews a lock for ARGV[2] milliseconds, or with 0 frees it, unless another holds it.
# It starts with a write, so that a demoted primary fails instead of naming a stale holder.
_CLAIM = """
redis.call('set', KEYS[1], ARGV[1], 'NX')
if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('pexpire', KEYS[1], ARGV[2])
"""


class RedisRegistry(Registry):
    """Keeps leases and locks in Redis, and rides out its outages."""

    def __init__(self, redis: Redis, cluster_name: str, token: str) -> None:
        self._redis = redis
        self._token = token.encode()
        self._ignored: dict[str, set[str]] = {}  # by key: the leases that have been warned of
        self._keys = {kind: f"baton:{cluster_name}:{kind}" for kind in MemberKind}
        self._prefix = f"baton:{cluster_name}:"
        self._claim_script = redis.register_script(_CLAIM)
        self._is_down = False
        self._failures = 0

    @classmethod
    @asynccontextmanager
    async def connect(cls, url: str, cluster_name: str, token: str = "") -> AsyncIterator[Self]:
        """Connects to Redis. It may still be down, but a refused login or certificate raises."""
        try:
            redis = Redis.from_url(
                url,
                decode_responses=True,
                encoding_errors="replace",  # a forged lease may hold any bytes
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),
                retry_on_error=[ResponseError],  # with no retries, this only disconnects
            )
            redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):  # its text may quote the password
            raise BatonError(
                "--redis must be like redis://:PASSWORD@HOST:6379/0 or, for TLS, rediss://… with "
                "redis-py's options; percent-encode the password"
            ) from None
        async with redis:
            registry = cls(redis, cluster_name, token)
            await registry._check_login()
            yield registry

    async def hold_lease(self, kind: MemberKind, address: str) -> NoReturn:
        key = self._keys[kind]
        try:
            while True:
                with self._tolerate_outage():
                    await self._renew(key, address)
                await asyncio.sleep(LEASE_RENEW_S)
        finally:
            with suppress(RedisError, OSError):  # on an error, the lease just expires
                await self._redis.zrem(key, self._signed(key, address))
                await self._redis.publish(key, "")

    async def watch(self, kind: MemberKind) -> AsyncIterator[frozenset[str]]:
        key, known = self._keys[kind], None
        while True:
            with self._tolerate_outage():
                async with self._redis.pubsub() as changes:
                    await changes.subscribe(key)
                    failures = self._failures
                    while failures == self._failures:  # after one, this may be a demoted primary
                        await changes.get_message(
                            timeout=LEASE_RENEW_S
                        )  # an expiry is not announced
                        leased = await self._read(key)
                        _raise_if_cancelled()
                        if leased != known:
                            yield (known := leased)
            await asyncio.sleep(LEASE_RENEW_S)

    @asynccontextmanager
    async def lock(self, name: LockName = LockName.DESIRED_STATE) -> AsyncIterator[None]:
        """Takes the lock as a lease, so that a router that dies releases it."""
        claim = partial(self._claim, name, secrets.token_hex(16))

        async def renew() -> NoReturn:
            while True:
                await asyncio.sleep(LEASE_RENEW_S)
                await claim(LEASE_S)

        is_ours = await claim(LEASE_S)
        if is_ours is None:  # the pooled connection may be from before a restart or failover
            is_ours = await claim(LEASE_S)
        if is_ours is None:
            reason = "the cluster cannot be changed while Redis is down"
            raise RequestError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        if not is_ours:
            raise LockedError
        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewing.cancel()
            await claim(0)

    async def watch_leadership(self) -> AsyncIterator[bool]:
        """Competes for the leader's lease. While Redis is down, no router leads."""
        claim, known = partial(self._claim, "leader", secrets.token_hex(16)), None
        try:
            while True:
                if (leads := bool(await claim(LEASE_S))) != known:
                    yield (known := leads)
                await asyncio.sleep(LEASE_RENEW_S)
        finally:
            with suppress(asyncio.CancelledError):  # `_claim` raises the pending cancellation again
                await claim(0)

    async def _claim(self, name: str, holder: str, seconds: int) -> bool | None:
        """Returns whether `holder` has the lease, or None if Redis is down."""
        with self._tolerate_outage():
            return bool(await self._claim_script([self._prefix + name], [holder, 1000 * seconds]))
        return None

    async def _check_login(self) -> None:
        with self._tolerate_outage():
            try:
                await self._now_s()
            except (AuthenticationError, ResponseError) as error:
                raise BatonError(f"Redis refused us; check the --redis URL: {error}") from error
            except RedisError as error:
                if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                    raise
                remedy = "add ?ssl_ca_certs=FILE to the --redis URL"
                raise BatonError(f"cannot trust Redis's certificate; {remedy}: {error}") from error

    async def _renew(self, key: str, address: str) -> None:
        now_s = await self._now_s()
        renewal = self._redis.pipeline()
        renewal.zremrangebyscore(key, "-inf", now_s)
        renewal.zadd(key, {self._signed(key, address): now_s + LEASE_S})
        renewal.expire(key, LEASE_S)
        _, is_new, _ = await renewal.execute()
        self._note_recovery()
        if is_new:
            await self._redis.publish(key, "")

    async def _read(self, key: str) -> frozenset[str]:
        """Returns the live leases. Dropping expired ones is a write, so a demoted primary fails."""
        reading = self._redis.pipeline()
        reading.zremrangebyscore(key, "-inf", await self._now_s())
        reading.zrange(key, 0, -1)
        _, leases = await reading.execute()
        self._note_recovery()
        return self._verified(key, leases)

    def _signed(self, key: str, address: str) -> str:
        """Signs the key too, so that a lease is valid for one cluster and kind of member only."""
        signature = hmac.digest(self._token, f"lease {key} {address}".encode(), "sha256")
        return f"{address} {signature.hex()}"

    def _verified(self, key: str, leases: list[str]) -> frozenset[str]:
        addresses = {lease: lease.partition(" ")[0] for lease in leases}
        ignored = {
            lease
            for lease, address in addresses.items()
            if not hmac.compare_digest(lease.encode(), self._signed(key, address).encode())
        }
        for lease in ignored - self._ignored.get(key, set()):
            log.warning(
                "ignoring the lease of %.200r: it is not signed with this BATON_CLUSTER_TOKEN; "
                "give every router and node the same token and version",
                addresses[lease],
            )
        self._ignored[key] = ignored
        return frozenset(addresses[lease] for lease in addresses.keys() - ignored)

    async def _now_s(self) -> float:
        seconds, microseconds = await self._redis.time()
        return seconds + microseconds / 1e6

    def _note_recovery(self) -> None:
        if self._is_down:
            self._is_down = False
            log.info("Redis answers again")

    @contextmanager
    def _tolerate_outage(self) -> Iterator[None]:
        """Suppresses an error from Redis, and logs the first one of each outage."""
        try:
            yield
        except (RedisError, OSError) as error:
            if not self._is_down:
                log.warning("no member can join until Redis answers: %s", error)
            self._is_down = True
            self._failures += 1
        _raise_if_cancelled()


def _raise_if_cancelled() -> None:
    """Raises a cancellation that was swallowed, as redis-py's `wait_for` can in Python 3.11."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError

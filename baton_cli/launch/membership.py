"""Checks the flags with which `baton router` and `baton node` join a multi-host cluster."""

import os
import socket
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Self

from baton.core.addresses import Endpoint, is_loopback
from baton.core.errors import BatonError
from baton.core.settings import ClusterSettings, TlsSettings
from baton.registry.in_redis import RedisRegistry
from baton.wire.credentials import Credentials, Tls

_WILDCARDS = {"0.0.0.0": socket.AF_INET, "::": socket.AF_UNSPEC}


@dataclass(frozen=True)
class Membership:
    """How a router or node joins a cluster: the registry, its own address and its credentials."""

    redis_url: str
    cluster_name: str
    endpoint: Endpoint
    credentials: Credentials

    @classmethod
    def of(cls, cluster: ClusterSettings, tls: TlsSettings, host: str, port: int) -> Self:
        """Raises if the member would be open to anyone, or out of its peers' reach."""
        if not cluster.redis:
            raise BatonError("give --redis URL; on one host, `baton serve` needs no Redis")
        token = os.environ.get("BATON_CLUSTER_TOKEN", "")
        if not token and not is_loopback(host):
            raise BatonError(
                f"--host {host} listens beyond loopback, which needs BATON_CLUSTER_TOKEN; set it "
                "to the same secret for every router and node"
            )
        advertised = (cluster.advertise_host or _own_address(host)).strip("[]")
        if advertised in _WILDCARDS or (is_loopback(host) and not is_loopback(advertised)):
            raise BatonError(
                f"peers could not reach --advertise-host {advertised} with --host {host}; listen "
                "on 0.0.0.0 or ::, and advertise one of this host's addresses"
            )
        endpoint, credentials = Endpoint(host, port, advertised), Credentials(token, Tls.load(tls))
        return cls(cluster.redis, cluster.cluster_name, endpoint, credentials)

    def connect_registry(self) -> AbstractAsyncContextManager[RedisRegistry]:
        return RedisRegistry.connect(self.redis_url, self.cluster_name, self.credentials.token)


def _own_address(host: str) -> str:
    """Returns `host`, or for a wildcard an address of this machine that peers can call."""
    if host not in _WILDCARDS:
        return host
    name = socket.gethostname()
    with suppress(OSError):
        for *_, (address, *_) in socket.getaddrinfo(name, None, _WILDCARDS[host]):
            if not is_loopback(str(address)) and not str(address).startswith("fe80:"):
                return str(address)
    raise BatonError(f"{name} has no address that peers could call; give --advertise-host")

"""How a node's ranks find each other as they start, in any order and on any hosts."""

import logging
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.core.node import ProcessId
from baton.node.executor.channel import Hello, Welcome, WorkerChannel
from baton.telemetry.processes import identify_process
from baton.wire.sockets import listen

log = logging.getLogger(__name__)

MUSTER_S = 3600.0  # another host may still be downloading the weights
HANDSHAKE_S = 5
TURN_S = 120  # rank 0 hears its callers one at a time
_RETRY_S = 0.1


@dataclass(frozen=True)
class Rendezvous:
    node_id: str
    place: Path | Endpoint  # where rank 0 listens
    token: str
    terms: dict[str, str]

    def lead(self, size: int, store_port: int) -> list[tuple[WorkerChannel, ProcessId]]:
        """Returns the others, by rank."""
        found: dict[int, tuple[WorkerChannel, ProcessId]] = {}
        deadline_s = time.monotonic() + MUSTER_S
        with self._listen() as listener:
            while missing := [rank for rank in range(1, size) if rank not in found]:
                listener.settimeout(max(deadline_s - time.monotonic(), _RETRY_S))
                try:
                    line = WorkerChannel(listener.accept()[0], "a rank that was joining")
                except TimeoutError:
                    raise BatonError(f"rank {missing[0]} never came; see --nnodes") from None
                if not line.authenticate(self.token, is_first=True, timeout_s=HANDSHAKE_S):
                    log.warning("turning away a caller that lacks the BATON_CLUSTER_TOKEN")
                    line.close()
                    continue
                hello = line.expect(Hello)
                if refusal := self._objection(hello, missing):
                    line.send(Welcome(0, refusal))
                    raise BatonError(refusal)
                line.far_end = f"{self.node_id} rank {hello.rank}"
                found[hello.rank] = line, hello.process
        for line, _ in found.values():
            line.send(Welcome(store_port))
        return [found[rank] for rank in range(1, size)]

    def follow(self, rank: int) -> tuple[WorkerChannel, int]:
        """Returns once all have come, with the port of rank 0's store."""
        line = WorkerChannel(self._dial(), "rank 0")
        if not line.authenticate(self.token, is_first=False, timeout_s=TURN_S):
            raise BatonError(
                "what listens at --dist-init-addr is not rank 0, or has another BATON_CLUSTER_TOKEN"
            )
        line.send(Hello(rank, identify_process(os.getpid()), self.terms))
        if (welcome := line.expect(Welcome)).refusal:
            raise BatonError(welcome.refusal)
        return line, welcome.store_port

    def _objection(self, hello: Hello, missing: list[int]) -> str | None:
        for name, ours in self.terms.items():
            if (theirs := hello.terms.get(name)) != ours:
                return f"{name} is {ours} on rank 0 and {theirs} on rank {hello.rank}"
        if hello.rank not in missing:
            return f"rank {hello.rank} came twice; give each host its own --node-rank"
        return None

    def _listen(self) -> socket.socket:
        if isinstance(self.place, Path):
            self.place.unlink(missing_ok=True)  # of the last incarnation
            return socket.create_server(os.fspath(self.place), family=socket.AF_UNIX)
        log.info("waiting at %s for the other hosts' ranks", self.place.advertised)
        try:
            return listen(self.place.host, self.place.port)
        except OSError as error:
            raise BatonError(f"cannot listen on --dist-init-addr's port: {error}") from error

    def _dial(self) -> socket.socket:
        """Rank 0 may not listen yet, and its name may not even resolve."""
        if isinstance(self.place, Endpoint):
            log.info("calling rank 0 at %s", self.place.advertised)
        deadline_s = time.monotonic() + MUSTER_S
        while True:
            try:
                if isinstance(self.place, Endpoint):
                    return socket.create_connection(
                        (self.place.advertised_host, self.place.port), 5
                    )
                with socket.socket(socket.AF_UNIX) as local:
                    local.connect(os.fspath(self.place))
                    return local.dup()
            except OSError as error:
                if time.monotonic() > deadline_s:
                    raise BatonError(f"cannot reach rank 0 at --dist-init-addr: {error}") from error
                time.sleep(_RETRY_S)

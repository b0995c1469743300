"""A router's life, under `baton serve` or on its own: it serves, drains and stops."""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from threading import Thread

from baton.checkpoint.identity import find_checkpoint
from baton.checkpoint.tokenizer import tokenizer_digest
from baton.registry.base import MemberKind, Registry
from baton.telemetry import otlp
from router.app import create_app
from router.cluster.connection import ClusterConnection
from router.cluster.peer_routers import PeerRouters
from router.control.cluster_control import ClusterControl
from router.control.role_changer import RoleChanger
from router.control.weight_sync import WeightSyncer
from router.http.server import HttpServer
from router.inputs.processor import InputProcessor
from router.spec import RouterSpec

# While a thread prepares a long prompt, the event loop waits this long each time that it needs the
# GIL, which is several times a step. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0002
# A step makes a few short-lived objects for each stream. At Python's 700, each would be collected.
YOUNG_OBJECTS = 20_000


class RouterProcess:
    def __init__(self, spec: RouterSpec, registry: Registry, waits_for_all: bool) -> None:
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.set_threshold(YOUNG_OBJECTS)
        self._spec = spec
        self._registry = registry
        tokenizer = tokenizer_digest(spec.config.folder)
        self.cluster = ClusterConnection(spec.settings, spec.credentials, tokenizer, waits_for_all)
        self.siblings = PeerRouters(spec.credentials)
        model = InputProcessor(spec.model, spec.config, spec.settings)
        control = ClusterControl(self.cluster, registry)
        self._mover = RoleChanger(self.cluster, registry, spec.settings)
        self._exporting = ExitStack()
        instance, spans = f"{socket.gethostname()}-{os.getpid()}", None
        tracing = otlp.open_tracer(spec.telemetry, "baton-router", instance)
        if tracer := self._exporting.enter_context(tracing):
            from router.observers.tracing import RequestTracer  # it needs the tracing extra

            spans = RequestTracer(tracer, model.name)
        app = create_app(
            spec.settings,
            model,
            self.cluster,
            self.siblings,
            control,
            self._mover,
            spec.telemetry,
            spans,
        )
        self._http = HttpServer(app)

    def drain(self) -> bool:
        self.cluster.draining.set()
        return True

    def prefer_own_checkpoint(self) -> None:
        """Identifies the router's MODEL in the background, since that may mean hashing it."""
        loop, spec = asyncio.get_running_loop(), self._spec

        def identify() -> None:
            if own := find_checkpoint(spec.model, spec.config):
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self.cluster.prefer, own)

        Thread(target=identify, daemon=True).start()

    async def run(self, when_started: Callable[[], None]) -> None:
        """Returns once it has drained."""
        with self._exporting:
            await self._serve(when_started)

    async def _serve(self, when_started: Callable[[], None]) -> None:
        async def follow(members: MemberKind, tell: Callable[[Iterable[str]], None]) -> None:
            async for addresses in self._registry.watch(members):
                tell(addresses)

        async def announce() -> None:
            await self.cluster.started.wait()
            when_started()

        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(self._http.serve_on(self._spec.socket_descriptor))
            chores = [
                tasks.create_task(self.cluster.keep_time()),
                tasks.create_task(WeightSyncer(self.cluster).run()),
                tasks.create_task(self._mover.run()),
                tasks.create_task(follow(MemberKind.NODES, self.cluster.set_addresses)),
                tasks.create_task(follow(MemberKind.ROUTERS, self.siblings.set_addresses)),
                tasks.create_task(announce()),
            ]
            await self.cluster.draining.wait()
            if await self._http.finish_requests(self._spec.settings.shutdown_timeout):
                self._http.should_exit = True
                await serving
            for task in (serving, *chores):
                task.cancel()

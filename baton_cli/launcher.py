"""Starts a whole cluster on this host, watches it, and leaves nothing behind."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TypeVar

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import (
    Device,
    EngineSettings,
    LoadFormat,
    ModelSettings,
    RouterSettings,
    TopologySettings,
)
from baton_cli.children.pipes import Child, ask
from baton_cli.children.specs import FrontSpec, NodeSpec, ProbeSpec, RouterSpec, Survey
from baton_cli.layout import Slot, lay_out

log = logging.getLogger(__name__)
T = TypeVar("T")

# How long an OpenMP thread spins before it sleeps: long enough to span the gaps within a step,
# and short enough that a node that has gone idle leaves the cores to the others.
_OPENMP_SPINS = "3000"
_MAX_FOLDER_BYTES = 80  # a Unix socket's path has about 100


@dataclass(frozen=True)
class Order:
    """All that the user asked for."""

    model: str
    topology: TopologySettings
    router: RouterSettings
    checkpoint: ModelSettings
    engine: EngineSettings


@dataclass(frozen=True)
class Plan:
    """An order that has been found to fit this host, with its model on disk."""

    order: Order
    config: ModelConfig
    survey: Survey
    slots: list[Slot]

    @property
    def engine(self) -> EngineSettings:
        return replace(
            self.order.engine,
            device=self.survey.device,
            dtype=self.survey.dtype,
            cache_transfer_protocol=self.survey.transport,
        )


def listen(settings: RouterSettings) -> socket.socket:
    """Comes first, so that a busy port is found before a download and not after it."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise BatonError(
            f"cannot listen on {settings.host} port {settings.port}: {reason}; "
            "choose another --port or --host"
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def prepare(order: Order) -> Plan:
    """Makes every check that it can before it downloads the weights."""
    folder = hub.fetch_metadata(order.model, order.checkpoint.revision)
    config = ModelConfig.read(folder, order.checkpoint.hf_overrides)
    survey = asyncio.run(ask("probe", ProbeSpec(config, order.engine), Survey))
    if (order.engine.max_model_len or 0) > config.max_positions:
        raise BatonError(
            f"--max-model-len is {order.engine.max_model_len:,}, but the model's "
            f"max_position_embeddings is {config.max_positions:,}; --hf-overrides can raise that"
        )
    slots = lay_out(order.topology, survey, order.engine.gpu_memory_utilization)
    Tokenizer(folder)
    if order.checkpoint.load_format is LoadFormat.AUTO:
        hub.fetch_weights(order.model, folder)
    return Plan(order, config, survey, slots)


@dataclass
class Running:
    max_model_len: int
    _router: Child
    _nodes: dict[Child, tuple[NodeRole, str]]  # with the address of each

    async def supervise(self) -> NoReturn:
        """Goes on for as long as requests can be served."""
        deaths = {asyncio.create_task(_death(c)): c for c in (self._router, *self._nodes)}
        while True:
            done, _ = await asyncio.wait(deaths, return_when=asyncio.FIRST_COMPLETED)
            death = done.pop()
            was_node = self._nodes.pop(deaths.pop(death), None)
            if not was_node or all(role is NodeRole.PREFILL for role, _ in self._nodes.values()):
                raise BatonError(death.result())
            log.error("%s; going on without it", death.result())
            self._router.tell([address for _, address in self._nodes.values()])


@asynccontextmanager
async def launch(plan: Plan, listener: socket.socket) -> AsyncIterator[Running]:
    token = os.environ.get("BATON_CLUSTER_TOKEN") or secrets.token_urlsafe(32)
    children: list[Child] = []
    async with AsyncExitStack() as stack:
        folders = [_private_folder() for _ in plan.slots]
        for folder in folders:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.push_async_callback(lambda: asyncio.gather(*(child.stop() for child in children)))

        order = plan.order
        for slot, folder in zip(plan.slots, folders, strict=True):
            load_format, engine = order.checkpoint.load_format, plan.engine
            node = NodeSpec(
                slot.id, slot.role, plan.config, load_format, engine, slot.budget_bytes, folder
            )
            environment = _environment(slot, plan.survey)
            children.append(
                await Child.start("front", slot.id, FrontSpec(node, token), environment)
            )
        fronts = list(children)
        spec = RouterSpec(order.model, plan.config, order.router, listener.fileno(), token)
        router = await Child.start("router", "router", spec, descriptors=[listener.fileno()])
        children.append(router)
        listener.close()

        addresses = await _all_or_first_error(front.report(str) for front in fronts)
        router.tell(addresses)
        roles = (slot.role for slot in plan.slots)
        nodes = dict(zip(fronts, zip(roles, addresses, strict=True), strict=True))
        yield Running(await router.report(int), router, nodes)


def describe(plan: Plan) -> str:
    roles = Counter(slot.role for slot in plan.slots)
    nodes = " + ".join(f"{count} {role}" for role, count in roles.items())
    survey = plan.survey
    path = f", KV over {survey.transport}" if NodeRole.PREFILL in roles else ""
    return f"{nodes} on {survey.device_name}, in {survey.dtype}{path}"


def _private_folder() -> Path:
    too_deep = len(os.fsencode(tempfile.gettempdir())) > _MAX_FOLDER_BYTES
    return Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp" if too_deep else None))


def _environment(slot: Slot, survey: Survey) -> dict[str, str]:
    if survey.device is Device.CPU:
        return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", _OPENMP_SPINS)}
    # Its own card comes first, so every thread uses that. The rest stay visible, for CUDA IPC.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else [str(card) for card in range(len(survey.memories))]
    cards.insert(0, cards.pop(slot.card))
    return {"CUDA_VISIBLE_DEVICES": ",".join(cards)}


async def _death(child: Child) -> str:
    try:
        while True:
            await child.report(object)
    except BatonError as error:
        return str(error)


async def _all_or_first_error(jobs: Iterable[Awaitable[T]]) -> list[T]:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

"""Starts a whole cluster on this host, and leaves nothing behind."""

import asyncio
import os
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.checkpoint.digests import WeightsDigest
from baton.checkpoint.tokenizer import Tokenizer
from baton.core import addresses
from baton.core.errors import BatonError
from baton.core.settings import (
    Device,
    DistributedBackend,
    EngineSettings,
    LoadFormat,
    ModelSettings,
    RouterSettings,
    TelemetrySettings,
    TlsSettings,
    TopologySettings,
    TransferSettings,
)
from baton.node.spec import NodeSpec
from baton.telemetry import logs, otlp
from baton.wire import sockets
from baton.wire.credentials import Credentials, Tls
from baton_cli.launch.child_process import ChildProcess, query_child
from baton_cli.launch.device_assignment import (
    DeviceAssignment,
    assign_topology,
    tensor_parallel_sizes,
    transports_between,
)
from baton_cli.launch.specs import DeviceInfo, ProbeSpec
from baton_cli.launch.supervised_node import SupervisedNode
from baton_cli.launch.supervisor import Supervisor
from router.spec import RouterSpec

# How long an OpenMP thread spins before it sleeps: long enough to span the gaps within a step,
# and short enough that a node that has gone idle leaves the cores to the others.
_OPENMP_SPINS = "3000"
# Tensors come from a heap of huge pages that is kept between steps: fewer TLB misses and faults.
_HUGE_PAGES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", f"mmap_threshold={32 << 20}", f"top_pad={64 << 20}")
)


@dataclass(frozen=True)
class ServeConfig:
    """All that the user asked for."""

    model: str
    topology: TopologySettings = field(default_factory=TopologySettings)
    router: RouterSettings = field(default_factory=RouterSettings)
    checkpoint: ModelSettings = field(default_factory=ModelSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    transfer: TransferSettings = field(default_factory=TransferSettings)
    tls: TlsSettings = field(default_factory=TlsSettings)
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)


@dataclass(frozen=True)
class LaunchPlan:
    """An order that has been found to fit this host, with its model on disk."""

    serve_config: ServeConfig
    config: ModelConfig
    device_info: DeviceInfo
    assignments: list[DeviceAssignment]
    credentials: Credentials

    @property
    def engine(self) -> EngineSettings:
        engine, survey = self.serve_config.engine, self.device_info
        backend = engine.distributed_backend
        if backend is DistributedBackend.AUTO:
            on_gpus = survey.device is Device.CUDA
            backend = DistributedBackend.NCCL if on_gpus else DistributedBackend.GLOO
        return replace(
            engine, device=survey.device, dtype=survey.dtype, distributed_backend=backend
        )

    def node(self, slot: DeviceAssignment, folder: Path) -> NodeSpec:
        return NodeSpec(
            id=slot.id,
            role=slot.role,
            config=self.config,
            load_format=self.serve_config.checkpoint.load_format,
            engine=replace(self.engine, tensor_parallel_size=slot.size),
            transfer=self.serve_config.transfer,
            budget_bytes=slot.budget_bytes,
            credentials=self.credentials,
            folder=folder,
            telemetry=self.serve_config.telemetry,
            grace_s=self.serve_config.router.grace_period,
            environments=tuple(_environment(slot, card, self.device_info) for card in slot.devices),
        )


def start_telemetry(process_name: str, settings: TelemetrySettings) -> None:
    """Sets up this process's log, and fails now if traces are asked for and cannot be sent."""
    logs.configure(process_name, settings.log_format)
    otlp.check_tracing(settings)


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Comes first, so that a busy port is found before a download and not after it."""
    try:
        return sockets.listen(host, port, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise BatonError(
            f"cannot listen on {host} port {port}: {reason}; choose another {flag} or --host"
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{addresses.with_port(host, port)}"


def prepare(
    order: ServeConfig,
    arrange: Callable[[DeviceInfo, EngineSettings], list[DeviceAssignment]] | None = None,
) -> LaunchPlan:
    """Makes every check that it can before it downloads the weights.

    `arrange` takes the place of the order's topology.
    """
    token = os.environ.get("BATON_CLUSTER_TOKEN") or secrets.token_urlsafe(32)
    credentials = Credentials(token, Tls.load(order.tls))
    folder = hub.fetch_metadata(order.model, order.checkpoint.revision)
    config = ModelConfig.read(folder, order.checkpoint.hf_overrides, order.checkpoint.quantization)
    if order.checkpoint.load_format is LoadFormat.AUTO:
        with suppress(BatonError):  # the weights have yet to be fetched
            WeightsDigest(folder)  # the ranks will find the digests remembered
    divided = tuple({*tensor_parallel_sizes(order.topology, order.engine).values()} - {1})
    probe = ProbeSpec(config, order.engine, order.transfer, divided)
    survey = asyncio.run(query_child("baton_cli.launch.entrypoints.probe", probe, DeviceInfo))
    if order.engine.distributed_backend is DistributedBackend.NCCL and survey.device is Device.CPU:
        raise BatonError("--distributed-backend nccl needs GPUs; leave the flag out")
    config.check_max_model_len(order.engine.max_model_len)
    arrange = arrange or partial(assign_topology, order.topology)
    slots = arrange(survey, order.engine)
    Tokenizer(folder, order.router.chat_template)
    if order.checkpoint.load_format is LoadFormat.AUTO:
        hub.fetch_weights(order.model, folder)
    return LaunchPlan(order, config, survey, slots, credentials)


@asynccontextmanager
async def launch(plan: LaunchPlan, listener: socket.socket) -> AsyncIterator[Supervisor]:
    """Enters once every node serves."""
    order, descriptor = plan.serve_config, listener.fileno()
    spec = RouterSpec(
        order.model, plan.config, order.router, descriptor, plan.credentials, order.telemetry
    )
    router = await ChildProcess.start(
        "baton_cli.launch.entrypoints.router", "router", spec, descriptors=[descriptor]
    )
    listener.close()
    nodes = [SupervisedNode(slot, partial(plan.node, slot)) for slot in plan.assignments]
    supervisor = Supervisor(router, nodes)
    try:
        await supervisor.until_ready()
        yield supervisor
    finally:
        await supervisor.stop()


def describe(plan: LaunchPlan) -> str:
    roles = Counter(slot.role for slot in plan.assignments)
    ranks = {slot.role: f" of {slot.size} ranks" for slot in plan.assignments if slot.size > 1}
    nodes = " + ".join(f"{count} {role}{ranks.get(role, '')}" for role, count in roles.items())
    survey = plan.device_info
    transports = " and ".join(transports_between(plan.assignments, survey))
    path = f", KV over {transports}" if transports else ""
    return f"{nodes} on {survey.device_name}, in {survey.dtype}{path}"


def _environment(slot: DeviceAssignment, card: int, survey: DeviceInfo) -> dict[str, str]:
    if survey.device is Device.CPU:
        defaults = {"GOMP_SPINCOUNT": _OPENMP_SPINS, "GLIBC_TUNABLES": _HUGE_PAGES}
        return {name: os.environ.get(name, value) for name, value in defaults.items()}
    # Its own card comes first, so every thread uses that. The rest stay visible, for CUDA IPC.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else [str(each) for each in range(len(survey.memories))]
    cards.insert(0, cards.pop(card))
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(cards)}
    if 1 < slot.size == len(slot.devices):  # else NCCL listens on an outer interface
        variables["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
    return variables

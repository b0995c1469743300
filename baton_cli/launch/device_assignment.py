"""Decides which nodes run on this host, on which cards, and with how much memory."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import (
    Device,
    DistributedBackend,
    DType,
    EngineSettings,
    TopologySettings,
    TransferProtocol,
)
from baton.core.units import GIB, gib
from baton_cli.launch.specs import DeviceInfo

log = logging.getLogger(__name__)

# The least that a node needs besides its weights: runtime, activations and a small pool.
_HEADROOM_BYTES = {Device.CUDA: 5 * GIB // 2, Device.CPU: GIB // 2}
# On the rest of a shared card. A prefill node holds a prompt for a step or two, and the others
# hold it for as long as its answer takes.
_CLAIMS = {NodeRole.PREFILL: 1, NodeRole.DECODE: 2, NodeRole.MIXED: 2}
# A node gives up this share of its memory to have cards that are next to each other.
_PRICE_OF_NEIGHBOURS = 0.05


class NodeRequest(NamedTuple):
    """A node that is to run here."""

    id: str
    role: NodeRole
    ranks: int  # on this host
    size: int  # on all


@dataclass(frozen=True)
class DeviceAssignment:
    id: str
    role: NodeRole
    devices: tuple[int, ...]  # one for each rank on this host
    budget_bytes: int  # of each
    size: int = 1  # its ranks on all hosts


def node_counts(topology: TopologySettings) -> dict[NodeRole, int]:
    only_mixed = topology.prefill is None and topology.decode is None and topology.mixed
    default = 0 if only_mixed else 1
    wanted = {
        NodeRole.PREFILL: default if topology.prefill is None else topology.prefill,
        NodeRole.DECODE: default if topology.decode is None else topology.decode,
        NodeRole.MIXED: topology.mixed or 0,
    }
    if not wanted[NodeRole.DECODE] + wanted[NodeRole.MIXED]:
        raise BatonError("no node would generate; give --decode or --mixed a value of 1 or more")
    return wanted


def tensor_parallel_sizes(
    topology: TopologySettings, engine: EngineSettings
) -> dict[NodeRole, int]:
    own = {
        NodeRole.PREFILL: topology.prefill_tensor_parallel_size,
        NodeRole.DECODE: topology.decode_tensor_parallel_size,
    }
    roles = [role for role, count in node_counts(topology).items() if count]
    for role, size in own.items():
        if size and role not in roles:
            raise BatonError(
                f"--{role}-tensor-parallel-size is {size}, and there is no {role} node; "
                "--tensor-parallel-size is for every role"
            )
    return {role: own.get(role) or engine.tensor_parallel_size for role in roles}


def assign_topology(
    topology: TopologySettings, survey: DeviceInfo, engine: EngineSettings
) -> list[DeviceAssignment]:
    nodes = [
        NodeRequest(f"{role}-{index}", role, size, size)
        for role, size in tensor_parallel_sizes(topology, engine).items()
        for index in range(node_counts(topology)[role])
    ]
    slots = _share_out(nodes, survey, engine)
    if _starving(slots, survey) and topology == TopologySettings():
        size = engine.tensor_parallel_size
        slots = _share_out([NodeRequest("mixed-0", NodeRole.MIXED, size, size)], survey, engine)
        if not _starving(slots, survey):
            log.warning(
                f"starting one mixed node: {gib(slots[0].budget_bytes)} of memory has no room for "
                f"two copies of the weights ({gib(survey.rank_weights_bytes(size))} each) and "
                "their KV pools"
            )
    _check_peer_access(slots, survey)
    return _checked(slots, survey)


def transports_between(slots: list[DeviceAssignment], survey: DeviceInfo) -> list[TransferProtocol]:
    """The transports that these nodes' hand-offs will take, the best first."""
    pairs = _hand_offs(slots)
    blocked = [pair for pair in pairs if _lacks_peer_access(*pair, survey)]
    best = survey.transports[:1] if len(blocked) < len(pairs) else ()
    return [*best, *(survey.transports[1:2] if blocked else ())]


def _check_peer_access(slots: list[DeviceAssignment], survey: DeviceInfo) -> None:
    for source, target in _hand_offs(slots):
        if _lacks_peer_access(source, target, survey):
            fault = (
                f"GPU {source.devices[0]} ({source.id}) has no peer access to "
                f"GPU {target.devices[0]} ({target.id})"
            )
            if len(survey.transports) == 1:
                raise BatonError(
                    f"the transport ipc was asked for, and {fault}; leave out "
                    "--cache-transfer-protocol, or pick other GPUs with CUDA_VISIBLE_DEVICES"
                )
            log.warning("%s, so their KV goes over %s and not ipc", fault, survey.transports[1])


def _hand_offs(slots: list[DeviceAssignment]) -> list[tuple[DeviceAssignment, DeviceAssignment]]:
    sources = [slot for slot in slots if slot.role is NodeRole.PREFILL]
    return [(source, target) for source in sources for target in slots if target not in sources]


def _lacks_peer_access(
    source: DeviceAssignment, target: DeviceAssignment, survey: DeviceInfo
) -> bool:
    """Of their first ranks, which always exchange KV. The others find out as they connect."""
    cards = source.devices[0], target.devices[0]
    return TransferProtocol.IPC in survey.transports and cards in survey.without_peer_access


def assign_nodes(
    nodes: list[NodeRequest], survey: DeviceInfo, engine: EngineSettings
) -> list[DeviceAssignment]:
    return _checked(_share_out(nodes, survey, engine), survey)


def _checked(slots: list[DeviceAssignment], survey: DeviceInfo) -> list[DeviceAssignment]:
    if slot := _starving(slots, survey):
        on_gpus, spare_cards = (
            survey.device is Device.CUDA,
            len(survey.memories) - len(slot.devices),
        )
        remedies = {
            "run fewer nodes": len(slots) > max(len(survey.memories) // len(slot.devices), 1),
            "raise --tensor-parallel-size": on_gpus and spare_cards > 0,
            "pass --dtype bfloat16": survey.dtype is DType.FLOAT32,
            "raise --gpu-memory-utilization": on_gpus,
            "serve a smaller model": True,
        }
        raise BatonError(
            f"too little memory: a {'rank' if slot.size > 1 else 'node'} needs "
            f"{gib(_needed_bytes(survey, slot.size))} for this model in {survey.dtype}, and would "
            f"have {gib(slot.budget_bytes)}; "
            + ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        )
    return slots


def _starving(slots: list[DeviceAssignment], survey: DeviceInfo) -> DeviceAssignment | None:
    short = [slot for slot in slots if slot.budget_bytes < _needed_bytes(survey, slot.size)]
    return min(short, key=lambda slot: slot.budget_bytes, default=None)


def _needed_bytes(survey: DeviceInfo, size: int) -> int:
    return survey.rank_weights_bytes(size) + _HEADROOM_BYTES[survey.device]


def _share_out(
    nodes: list[NodeRequest], survey: DeviceInfo, engine: EngineSettings
) -> list[DeviceAssignment]:
    on_gpus = survey.device is Device.CUDA
    share = engine.gpu_memory_utilization if on_gpus else 1.0
    usable = [min(int(card.total_bytes * share), card.free_bytes) for card in survey.memories]
    has_nccl = on_gpus and engine.distributed_backend is not DistributedBackend.GLOO
    tenants: list[list[NodeRequest]] = [[] for _ in usable]

    def place(node: NodeRequest) -> tuple[int, ...]:
        if has_nccl and node.ranks > len(usable):
            raise BatonError(
                f"{node.id} needs {node.ranks} GPUs, and this host shows {len(usable)}; lower "
                "--tensor-parallel-size, or span hosts with `baton node --nnodes`"
            )
        shares = [room / (len(others) + 1) for room, others in zip(usable, tenants, strict=True)]
        cards = _neighbours(node.ranks, shares)
        if not cards:
            sharers = [len(others) for others in tenants]
            for _ in range(node.ranks):
                free = (card for card in range(len(usable)) if not (has_nccl and card in cards))
                cards.append(max(free, key=lambda card: usable[card] / (sharers[card] + 1)))
                sharers[cards[-1]] += 1
        for card in cards:
            tenants[card].append(node)
        return tuple(sorted(cards))  # so a rank has the same place, and NIC, on every host

    def budget_bytes(node: NodeRequest, card: int) -> int:
        needed = sum(_needed_bytes(survey, other.size) for other in tenants[card])
        least = _needed_bytes(survey, node.size) * min(usable[card], needed) // needed
        claims = sum(_CLAIMS[other.role] for other in tenants[card])
        return least + max(usable[card] - needed, 0) * _CLAIMS[node.role] // claims

    placed = [(node, place(node)) for node in nodes]
    return [
        DeviceAssignment(
            node.id, node.role, cards, min(budget_bytes(node, card) for card in cards), node.size
        )
        for node, cards in placed
    ]


def _neighbours(ranks: int, shares: list[float]) -> list[int]:
    """The first aligned run of cards, such as 0-3 or 4-7, with about as much memory as any choice.

    Such cards are the ones that share an NVLink bridge, a PCIe switch or a socket.
    """
    if not 1 < ranks <= len(shares):
        return []
    enough = (1 - _PRICE_OF_NEIGHBOURS) * sorted(shares)[-ranks]
    for first in range(0, len(shares) - ranks + 1, ranks):
        if min(shares[first : first + ranks]) >= enough:
            return list(range(first, first + ranks))
    return []

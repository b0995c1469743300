"""Decides which nodes run on this host, on which card, and with how much memory."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

from baton.core.errors import BatonError
from baton.core.node import NodeRole
from baton.core.settings import Device, DType, TopologySettings
from baton.core.units import GIB, gib
from baton_cli.children.specs import Survey

log = logging.getLogger(__name__)

# The least that a node needs besides its weights: runtime, activations and a small pool.
_HEADROOM_BYTES = {Device.CUDA: 5 * GIB // 2, Device.CPU: GIB // 2}
# On the rest of a shared card. A prefill node holds a prompt for a step or two, and the others
# hold it for as long as its answer takes.
_CLAIMS = {NodeRole.PREFILL: 1, NodeRole.DECODE: 2, NodeRole.MIXED: 2}


@dataclass(frozen=True)
class Slot:
    id: str
    role: NodeRole
    card: int
    budget_bytes: int


def counts(topology: TopologySettings) -> dict[NodeRole, int]:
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


def lay_out(topology: TopologySettings, survey: Survey, gpu_utilization: float) -> list[Slot]:
    needed_bytes = _needed_bytes(survey)

    def tightest(slots: list[Slot]) -> int:
        return min(slot.budget_bytes for slot in slots)

    slots = _share_out(counts(topology), survey, gpu_utilization)
    if tightest(slots) < needed_bytes and topology == TopologySettings():
        slots = _share_out({NodeRole.MIXED: 1}, survey, gpu_utilization)
        if tightest(slots) >= needed_bytes:
            log.warning(
                f"starting one mixed node: {gib(tightest(slots))} of memory has no room for two "
                f"copies of the weights ({gib(survey.weights_bytes)} each) and their KV pools"
            )
    return _checked(slots, survey)


def lay_out_one(node_id: str, role: NodeRole, survey: Survey, gpu_utilization: float) -> list[Slot]:
    [slot] = _share_out({role: 1}, survey, gpu_utilization)
    return _checked([replace(slot, id=node_id)], survey)


def _checked(slots: list[Slot], survey: Survey) -> list[Slot]:
    needed_bytes, least_bytes = _needed_bytes(survey), min(slot.budget_bytes for slot in slots)
    if least_bytes < needed_bytes:
        remedies = {
            "run fewer nodes": len(slots) > len(survey.memories),
            "pass --dtype bfloat16": survey.dtype is DType.FLOAT32,
            "raise --gpu-memory-utilization": survey.device is Device.CUDA,
            "serve a smaller model": True,
        }
        raise BatonError(
            f"too little memory: a node needs {gib(needed_bytes)} for this model in "
            f"{survey.dtype}, and would have {gib(least_bytes)}; "
            + ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        )
    return slots


def _needed_bytes(survey: Survey) -> int:
    return survey.weights_bytes + _HEADROOM_BYTES[survey.device]


def _share_out(wanted: dict[NodeRole, int], survey: Survey, gpu_utilization: float) -> list[Slot]:
    share = gpu_utilization if survey.device is Device.CUDA else 1.0
    usable = [min(int(card.total_bytes * share), card.free_bytes) for card in survey.memories]
    tenants: Counter[int] = Counter()
    nodes = []
    for role, count in wanted.items():
        for index in range(count):
            card = max(range(len(usable)), key=lambda card: usable[card] / (tenants[card] + 1))
            tenants[card] += 1
            nodes.append((f"{role}-{index}", role, card))

    def budget_bytes(role: NodeRole, card: int) -> int:
        least = min(_needed_bytes(survey), usable[card] // tenants[card])
        claims = sum(_CLAIMS[other] for _, other, place in nodes if place == card)
        return least + (usable[card] - least * tenants[card]) * _CLAIMS[role] // claims

    return [Slot(name, role, card, budget_bytes(role, card)) for name, role, card in nodes]

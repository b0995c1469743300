"""What a rank is made of, as its loop sees it."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from baton.core.errands import Errand
from baton.core.errors import BatonError
from baton.core.regime import Regime
from baton.core.shipping import MessagerNews, PoolHandle, Shipment
from baton.engine.step import LayerHook, Runner
from baton.media.tiling import Tiling
from baton.node.events import Condition

log = logging.getLogger(__name__)

Tell = Callable[[MessagerNews], None]


class Messager(Protocol):
    def allow(self, grant: int, blocks: Sequence[int]) -> None: ...
    def forbid(self, grant: int) -> None: ...
    def open(self, peer: str, pool: PoolHandle, tell: Tell) -> None: ...
    def close(self, peer: str) -> None: ...
    def ship(self, shipments: Sequence[Shipment]) -> LayerHook | None: ...


class OwnMessager(Messager, Protocol):
    handle: PoolHandle

    def spare_checksum(self) -> int: ...


class Plant(Protocol):
    """All that holds a rank's memory. Sleep takes its runner and its messager away."""

    tiling: Tiling | None

    @property
    def runner(self) -> Runner: ...
    @property
    def messager(self) -> OwnMessager: ...
    @property
    def condition(self) -> Condition: ...
    def do(self, task: Regime | Errand) -> str | None: ...


class Report(NamedTuple):
    condition: Condition
    answer: str = ""
    error: str | None = None


def attempt(plant: Plant, task: Regime | Errand) -> Report:
    try:
        answer = plant.do(task)
    except Exception as error:  # the node stays up, and takes no work if it is not whole
        is_foreseen = isinstance(error, BatonError)
        log.warning("%s failed: %s", type(task).__name__, error, exc_info=not is_foreseen)
        return Report(plant.condition, error=str(error) or type(error).__name__)
    return Report(plant.condition, answer or "")

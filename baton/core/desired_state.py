"""The state that operators put a whole cluster in: paused or not, asleep or not, which weights."""

from dataclasses import dataclass

from baton.core.kv_transfer import PoolHandles

INITIAL_WEIGHTS_ID = ""  # the id of those that a node loads as it starts
NO_WEIGHTS_ID = "none"


@dataclass(frozen=True, slots=True)
class WeightsInfo:
    id: str = INITIAL_WEIGHTS_ID  # minted at each update, since a version's name may be used again
    version: str = "0"
    folder: str | None = None  # that they came from; "" is each node's own MODEL
    digest: str = ""  # the digest of that folder's weights at the time


@dataclass(frozen=True, slots=True)
class DesiredState:
    """Nodes and routers pass on the one with the highest number, and nodes work towards it."""

    number: int = 0
    paused: bool = False
    grace_s: float = 0.0  # for the work in hand, which is then handed back
    weights_asleep: bool = False
    pool_asleep: bool = False
    weights: WeightsInfo = WeightsInfo()

    @property
    def is_asleep(self) -> bool:
        return self.weights_asleep or self.pool_asleep

    @property
    def is_open(self) -> bool:
        return not (self.paused or self.is_asleep or self.weights.id == NO_WEIGHTS_ID)


@dataclass(frozen=True, slots=True)
class WorkerState:
    """What one rank, or a whole node, has in memory."""

    weights_id: str
    weights_asleep: bool
    pool: PoolHandles | None

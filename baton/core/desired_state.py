"""The state that operators put a cluster in: paused or not, asleep or not, and which weights."""

from dataclasses import dataclass

from baton.core.kv_transfer import PoolHandles

INITIAL_WEIGHTS_ID = ""  # the weights that a node loads when it starts
NO_WEIGHTS_ID = "none"  # the weights were discarded, or are only partly written


@dataclass(frozen=True, slots=True)
class WeightsInfo:
    """Identifies one version of the weights, and says where a node can load it from."""

    id: str = INITIAL_WEIGHTS_ID  # random for each update, since a version name may be reused
    version: str = "0"  # the name that users see
    folder: str | None = None  # None for weights from a trainer; "" for each node's own MODEL
    digest: str = ""  # of the weights in that folder, at the time of the update


@dataclass(frozen=True, slots=True)
class DesiredState:
    """The state that every node should be in.

    Routers and nodes keep and pass on the one with the highest number, so it outlives any of them.
    """

    number: int = 0
    paused: bool = False
    grace_s: float = 0.0  # how long running requests may go on in a pause, before they are evicted
    weights_asleep: bool = False
    pool_asleep: bool = False
    weights: WeightsInfo = WeightsInfo()

    @property
    def is_asleep(self) -> bool:
        return self.weights_asleep or self.pool_asleep

    @property
    def is_open(self) -> bool:
        """Whether the cluster should serve requests."""
        return not (self.paused or self.is_asleep or self.weights.id == NO_WEIGHTS_ID)


@dataclass(frozen=True, slots=True)
class WorkerState:
    """What one rank, or a whole node, actually has in memory."""

    weights_id: str
    weights_asleep: bool
    pool: PoolHandles | None  # None while the pool is asleep

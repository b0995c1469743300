"""The drafter of each method of `--speculative-config`."""

from collections.abc import Callable

from baton.core.speculation import SpeculativeConfig
from baton.engine.speculation.base import Drafter
from baton.engine.speculation.device import DeviceDrafter
from baton.engine.speculation.ngram import NgramDrafter

DRAFTERS: dict[str, Callable[[SpeculativeConfig], Drafter]] = {
    "ngram": NgramDrafter,
    "mtp": lambda config: DeviceDrafter(),
    "draft_model": lambda config: DeviceDrafter(),
    "eagle3": lambda config: DeviceDrafter(),
}

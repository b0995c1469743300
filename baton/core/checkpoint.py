"""Identifies a checkpoint by every byte of its weights and by its config."""

import json
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

from baton.core.desired_state import INITIAL_WEIGHTS_ID, WeightsInfo

_ID_DIGITS = 16
_SHOWN_DIGITS = 12
_SHOWN_SETTINGS = 3


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The identity of the checkpoint that a node was started from.

    A weight update replaces the weights and keeps the config. So each method takes the cluster's
    `current` weights, and after an update only the configs can differ.
    """

    weights_digest: str = ""
    settings: str = ""  # the config as a flat JSON object, in which nested keys have dotted names

    def id(self, current: WeightsInfo) -> str:
        """Returns the name that responses give as `system_fingerprint`."""
        return _id(self._digest(current), self.settings)

    def matches(self, other: "Checkpoint", current: WeightsInfo) -> bool:
        """Whether nodes of the two checkpoints now compute the same model."""
        return self.id(current) == other.id(current)

    def can_load_from(self, peer: "Checkpoint", current: WeightsInfo) -> bool:
        """Whether the weights that a node of `peer` holds are meant for this config too.

        After an update they are if the nodes share a config, or were started from the same weight
        files and so differ only in their flags.
        """
        if current.id == INITIAL_WEIGHTS_ID:
            return self == peer
        return self.settings == peer.settings or self.weights_digest == peer.weights_digest

    def difference(self, served: "Checkpoint", current: WeightsInfo) -> str | None:
        """Describes how this checkpoint differs from the served one, or returns None."""
        ours, theirs = _shown_settings(self), _shown_settings(served)
        names = sorted({name for name, _ in ours.items() ^ theirs.items()})
        parts = [
            f"{name} is {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')}"
            for name in names[:_SHOWN_SETTINGS]
        ]
        if more := names[_SHOWN_SETTINGS:]:
            parts.append(f"{len(more)} more of its settings differ")
        own, wanted = self._digest(current), served._digest(current)
        if own != wanted:
            parts.insert(0, f"its weights are {own[:_SHOWN_DIGITS]}, not {wanted[:_SHOWN_DIGITS]}")
        return "; ".join(parts) or None

    def _digest(self, current: WeightsInfo) -> str:
        if current.id == INITIAL_WEIGHTS_ID:
            return self.weights_digest
        return current.digest or current.id  # weights from a trainer's memory have no files


def _shown_settings(checkpoint: Checkpoint) -> dict[str, str]:
    return {
        name: json.dumps(value) for name, value in json.loads(checkpoint.settings or "{}").items()
    }


@lru_cache(64)
def _id(weights_digest: str, settings: str) -> str:
    return sha256(f"{weights_digest} {settings}".encode()).hexdigest()[:_ID_DIGITS]

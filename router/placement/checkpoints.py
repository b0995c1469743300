"""Chooses the one checkpoint that a router sends new requests to."""

import logging
from collections.abc import Collection

from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import NO_WEIGHTS_ID, DesiredState, WeightsInfo
from router.placement.nodes import NodeView

log = logging.getLogger(__name__)


class ServedCheckpoint:
    """Chooses which checkpoint to serve, and marks the nodes that have another one as mismatched.

    Among the checkpoints that have a decode node, it prefers the router's own, and then the oldest.
    A checkpoint's age counts from the start of its first node, for as long as it has any node. So
    routers agree in whatever order they find the nodes, and restarting a node changes nothing.
    """

    def __init__(self, tokenizer: str) -> None:
        self.current: Checkpoint | None = None
        self.own: Checkpoint | None = None  # of the router's MODEL, once it is known
        self.fallbacks = 0  # changes made because no node was left to decode
        self._tokenizer = tokenizer
        self._since_unix_s: dict[Checkpoint, float] = {}
        self._decodable: set[Checkpoint] = set()

    def shares_tokenizer(self, node: NodeView) -> bool:
        return node.info.tokenizer == self._tokenizer

    def can_decode(self, checkpoint: Checkpoint, weights: WeightsInfo) -> bool:
        return any(checkpoint.matches(other, weights) for other in self._decodable)

    def choose(self, nodes: Collection[NodeView], desired_state: DesiredState) -> None:
        """Updates `current`, and each node's `mismatch`."""
        weights = desired_state.weights
        usable = [node for node in nodes if self.shares_tokenizer(node)]
        before, self._since_unix_s = self._since_unix_s, {}
        for info in sorted((node.info for node in usable), key=lambda i: i.started_unix_s):
            since_s = min(info.started_unix_s, before.get(info.checkpoint, info.started_unix_s))
            self._since_unix_s.setdefault(info.checkpoint, since_s)
        self._decodable = self._candidates(usable, desired_state)
        if self._decodable:
            self._switch_to(
                min(self._decodable, key=lambda candidate: self._sort_key(candidate, weights)),
                weights,
            )
        for node in nodes:
            mismatch = self._mismatch(node, weights)
            if mismatch and not node.mismatch:
                log.warning("%s is mismatched, and gets no new request: %s", node.info.id, mismatch)
            node.mismatch = mismatch

    def _candidates(
        self, nodes: Collection[NodeView], desired_state: DesiredState
    ) -> set[Checkpoint]:
        """Returns the checkpoints that can decode. A stale node counts only if all are stale.

        During an update or a sleep, nodes get their weights in any order, so the served one stays
        a candidate.
        """
        decoders = [node.info for node in nodes if node.decodes and node.is_in_service]
        present = {info.checkpoint for info in decoders}
        loaded = {
            info.checkpoint
            for info in decoders
            if info.fingerprint.weights == desired_state.weights.id != NO_WEIGHTS_ID
        }
        if self.current in present and not (loaded and desired_state.is_open):
            loaded.add(self.current)
        return loaded or present

    def _sort_key(
        self, checkpoint: Checkpoint, weights: WeightsInfo
    ) -> tuple[bool, bool, float, str]:
        """Orders the router's own checkpoint first, then its weights with other flags, then age."""
        own = self.own
        is_own = own is not None and checkpoint.matches(own, weights)
        has_own_weights = own is not None and checkpoint.weights_digest == own.weights_digest
        since_s = self._since_unix_s[checkpoint]
        return not is_own, not has_own_weights, since_s, checkpoint.id(weights)

    def _switch_to(self, checkpoint: Checkpoint, weights: WeightsInfo) -> None:
        last, self.current = self.current, checkpoint
        if last is None:
            log.info("serving the checkpoint %s", checkpoint.id(weights))
        elif not checkpoint.matches(last, weights):
            is_fallback = not self.can_decode(last, weights)
            self.fallbacks += is_fallback
            log.warning(
                "new requests now go to the checkpoint %s, since %s: %s",
                checkpoint.id(weights),
                f"no node of {last.id(weights)} is left to decode"
                if is_fallback
                else f"this router prefers it to {last.id(weights)}",
                checkpoint.difference(last, weights),
            )

    def _mismatch(self, node: NodeView, weights: WeightsInfo) -> str | None:
        checkpoint, served = node.info.checkpoint, self.current
        reasons = [] if self.shares_tokenizer(node) else ["its tokenizer is not this router's"]
        if served and not checkpoint.matches(served, weights):
            reasons.append(checkpoint.difference(served, weights) or "")
        return "; ".join(reasons) or None

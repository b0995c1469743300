"""What a router knows of each node, and the same as columns, to weigh all nodes at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.core.node import NodeInfo, NodeRole, NodeState, NodeStatus

# A node gets prompts until it has this many steps' worth: enough never to idle, and few enough
# that the rest wait in the router, where they hold no blocks and can still go anywhere.
BACKLOG_STEPS = 3
# Under `--disaggregate auto`, so many prompt tokens stay on a decode node that reports no slack. On
# a GPU they ride on a step that is bound by reading the weights, and cost less than a hand-off.
LOCAL_TOKENS = 256
_ANY_PAIRS = -1

Column = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(eq=False)
class NodeView:
    """A node's last report, and what this router has sent it that the report may not show."""

    info: NodeInfo
    status: NodeStatus
    pending_sequences: int = 0  # sequences
    pending_blocks: int = 0
    backlog_tokens: int = 0  # of prompts that it has to compute
    held_tokens: int = 0  # and of those that wait in the router for it
    last_placed: int = 0
    told_queued: int = 0
    mismatch: str | None = None  # how its checkpoint differs from the one that the router serves

    @property
    def state(self) -> str:
        """What operators are shown."""
        return "mismatched" if self.mismatch and self.is_in_service else self.status.state

    @property
    def is_in_service(self) -> bool:
        """Whether it takes work, or will once the cluster does."""
        return self.status.state not in (NodeState.DRAINING, NodeState.STALLED)

    @property
    def is_ready(self) -> bool:
        return self.status.state is NodeState.READY

    @property
    def decodes(self) -> bool:
        return self.info.role is not NodeRole.PREFILL

    @property
    def backlog(self) -> int:
        """The node's own count includes what other routers have sent."""
        return max(self.backlog_tokens, self.status.backlog_tokens)

    @property
    def can_start_soon(self) -> bool:
        return self.backlog < BACKLOG_STEPS * self.info.limits.max_num_batched_tokens

    @property
    def usable_blocks(self) -> int:
        return self.status.blocks.total - self.status.blocks.quarantined

    def row(self) -> tuple[int, ...]:
        """In the order of `NodeColumns`."""
        status, limits = self.status, self.info.limits
        block_size, slack = self.info.fingerprint.layout.block_size, status.prefill_headroom
        return (
            self.is_ready and limits.max_model_len,
            self.decodes,
            self.can_start_soon,
            limits.max_num_seqs,
            self.usable_blocks,
            status.free_capacity.sequences - self.pending_sequences,
            status.free_capacity.blocks - self.pending_blocks,
            self.backlog + self.held_tokens,
            (status.blocks.held + self.pending_blocks) * block_size,
            max(status.blocks.free - status.spare_blocks, 0) * block_size,
            status.running + status.waiting + self.pending_sequences,
            self.last_placed,
            slack.tokens - self.backlog if slack else LOCAL_TOKENS,
            slack.pairs if slack else _ANY_PAIRS,
        )


class NodeColumns(NamedTuple):
    longest: Column  # request that it takes: 0 unless it is ready
    decodes: Column
    can_start_soon: Column
    most_sequences: Column
    most_blocks: Column
    room_sequences: Column
    room_blocks: Column
    tokens_ahead: Column  # of a prompt that came now
    kv_tokens: Column
    free_tokens: Column  # that it can take without evicting any
    sequences: Column
    last_placed: Column
    slack_tokens: Column
    slack_pairs: Column

    def can_keep(self, missing: Column, cached: Column) -> Mask:
        """Whether the rest of a prompt would ride on one step, without holding up the streams."""
        attention = missing * cached / np.maximum(self.slack_pairs, 1)  # its share of the slack
        attention[self.slack_pairs == _ANY_PAIRS] = 0
        fits: Mask = missing <= np.maximum(self.slack_tokens, 0) * (1 - attention)
        return fits

"""The simulator for searches: the default placement and hand-off, on nodes reduced to counts.

It shares step times and constants with `SimulatedCluster`, and tests hold it to that one's times.
"""

from collections import deque
from collections.abc import Mapping
from http import HTTPStatus
from operator import attrgetter

from baton.core.errors import RequestError
from baton.core.node import NodeRole
from baton.core.settings import RouterSettings
from baton_cli.planner.simulation.outcome import Outcome
from baton_cli.planner.simulation.quick_node import QuickJob, QuickNode
from baton_cli.planner.simulation.stage import Shapes, SimulatorBase
from baton_cli.planner.workload import TOKENS_PER_PREFIX_ID
from router.placement.nodes import BACKLOG_STEPS
from router.placement.policies import MISSING_TOKEN_WEIGHT

_LOAD, _KV_TOKENS = attrgetter("load"), attrgetter("kv_tokens")
_PIECE_WORTH = (
    MISSING_TOKEN_WEIGHT + 1
) * TOKENS_PER_PREFIX_ID  # caches are full: a new token evicts another
_TURN = 1e-9  # added to a load for each placement so far, so that equals take turns


class QuickCluster(SimulatorBase):
    """Of mixed nodes, or of prefill and decode nodes."""

    def __init__(self, roles: Mapping[NodeRole, int], shapes: Shapes) -> None:
        super().__init__(roles, shapes)
        nodes = {
            role: [
                QuickNode(shape, self._clock, self._computed, self._answered)
                for _ in range(roles[role])
            ]
            for role, shape in self._shapes.items()
        }
        self._prefillers = nodes.pop(NodeRole.PREFILL, [])
        [(role, self._owners)] = nodes.items()
        owner = self._shapes[role]
        budget = self._shapes.get(NodeRole.PREFILL, owner).max_num_batched_tokens
        self._most_backlog = BACKLOG_STEPS * budget
        self._most_sequences = min(owner.max_num_seqs, owner.max_num_batched_tokens)
        self._pool_tokens = owner.pool_tokens
        self._queue: deque[Outcome] = deque()
        self._placements = self._set_aside = 0
        self._busy: set[QuickNode] = set()  # that cannot start a prompt soon
        self.last_full_s = -1.0  # when a request last found no room on any node that decodes

    def _take(self, outcome: Outcome) -> None:
        if len(self._queue) + self._set_aside >= RouterSettings.max_queued_requests:
            raise RequestError("the queue is full", status=HTTPStatus.TOO_MANY_REQUESTS)
        self._queue.append(outcome)
        self._flush()

    def _flush(self) -> None:
        while self._queue and self._place(self._queue[0]):
            self._queue.popleft()

    def _place(self, outcome: Outcome) -> bool:
        """As `Group.place` does under `--policy cost`. False if the request has to stay in line."""
        request, most_backlog, most = outcome.request, self._most_backlog, self._most_sequences
        if len(self._busy) == len(self._prefillers or self._owners):
            return False
        owners, fullest = self._owners, self._pool_tokens - request.prompt_tokens
        owner = min(owners, key=_KV_TOKENS if self._prefillers else _LOAD)
        is_plain = self._prefillers or not (request.prefix_ids or self._busy)  # no other will count
        if not (is_plain and owner.kv_tokens < fullest and owner.sequences < most):
            if not (owners := [n for n in owners if n.kv_tokens < fullest and n.sequences < most]):
                self.last_full_s = self._clock.now_s
                return False
            owner = min(owners, key=_KV_TOKENS if self._prefillers else _LOAD)

        computers = self._prefillers or owners
        node = min(computers, key=_LOAD) if self._prefillers else owner
        common, more = _hit_pieces(request.prefix_ids, computers)

        def cost(node: QuickNode) -> float:
            return node.load - _PIECE_WORTH * more.get(node, 0)

        def cached_tokens(node: QuickNode) -> int:
            return min(
                (common + more.get(node, 0)) * TOKENS_PER_PREFIX_ID, request.prompt_tokens - 1
            )

        node = min(node, *more, key=cost) if more else node
        if node.backlog_tokens >= most_backlog:
            if not (soon := [n for n in computers if n.backlog_tokens < most_backlog]):
                return False
            idlest = min(computers, key=lambda node: node.backlog_tokens + node.held_tokens)
            if cached_tokens(node) > cached_tokens(idlest):
                node.awaited_by.append(outcome)
                node.held_tokens += request.prompt_tokens - cached_tokens(node)
                self._set_aside += 1
                node.weigh()
                return True
            node = min(soon, key=cost)
        outcome.cached_tokens = cached_tokens(node) if request.prefix_ids else 0
        self._submit(outcome, node, owner if self._prefillers else node)
        return True

    def _submit(self, outcome: Outcome, computer: QuickNode, owner: QuickNode) -> None:
        request, cached = outcome.request, outcome.cached_tokens
        owner.sequences += 1
        owner.kv_tokens += request.prompt_tokens
        computer.backlog_tokens += request.prompt_tokens - cached
        if computer.backlog_tokens >= self._most_backlog:
            self._busy.add(computer)
        if request.prefix_ids:
            computer.cache(request, cached)
        self._placements += 1
        computer.turn = self._placements * _TURN
        computer.weigh()
        at_s = self._clock.now_s + self._hop_s * (1 if computer is owner else 2)
        computer.receive(QuickJob(outcome, request.prompt_tokens, owner, cached, at_s))

    def _computed(self, node: QuickNode, job: QuickJob) -> None:
        outcome, owner = job.outcome, job.owner
        job.at_s = self._clock.now_s + (0.0 if node is owner else self._hop_s)
        outcome.first_token_s = job.at_s + self._hop_s
        node.backlog_tokens -= job.prompt_tokens - outcome.cached_tokens
        if node in self._busy and node.backlog_tokens < self._most_backlog:
            self._end_holds(node)
        if outcome.request.output_tokens == 1:
            self._release(owner, outcome, outcome.first_token_s)
        elif node is owner:
            owner.join(job)
        else:
            owner.receive(job)
        node.weigh()
        self._flush()

    def _end_holds(self, node: QuickNode) -> None:
        self._busy.discard(node)
        self._queue.extendleft(reversed(node.awaited_by))
        self._set_aside -= len(node.awaited_by)
        node.awaited_by, node.held_tokens = [], 0

    def _answered(self, node: QuickNode, outcome: Outcome) -> None:
        self._release(node, outcome, self._clock.now_s + self._hop_s)
        node.weigh()
        self._flush()

    def _release(self, owner: QuickNode, outcome: Outcome, at_s: float) -> None:
        owner.sequences -= 1
        owner.kv_tokens -= outcome.request.prompt_tokens + outcome.request.output_tokens - 1
        self._end(outcome, at_s)


def _hit_pieces(ids: tuple[int, ...], nodes: list[QuickNode]) -> tuple[int, dict[QuickNode, int]]:
    """How many all the nodes have, and how many more each of those that have more."""
    for common, key in enumerate(ids):
        holders = [node for node in nodes if node.pieces.get(key, -1) >= node.evicted]
        if len(holders) < len(nodes):
            return common, {node: node.hits(ids[common:]) for node in holders}
    return len(ids), {}

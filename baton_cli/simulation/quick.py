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
from baton_cli.bench.traces import TracedRequest
from baton_cli.bench.workload import PREFIX_TOKENS
from baton_cli.simulation.outcome import Outcome
from baton_cli.simulation.quick_node import QuickJob, QuickNode
from baton_cli.simulation.stage import Shapes, Stage
from router.placement.nodes import BACKLOG_STEPS
from router.placement.policies import KV_TOKENS, OWN_TOKENS

_LOAD, _KV_TOKENS = attrgetter("load"), attrgetter("kv_tokens")
_HIT_WORTH = OWN_TOKENS + 1  # caches are full, so each token that is computed evicts another
_TURN = 1e-9  # added to a load for each placement so far, so that equals take turns


class QuickCluster(Stage):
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
        self._turns = dict.fromkeys(self._prefillers + self._owners, 0.0)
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
        fullest = self._pool_tokens - request.prompt_tokens
        owners = [n for n in self._owners if n.kv_tokens < fullest and n.sequences < most]
        if not owners:
            self.last_full_s = self._clock.now_s
            return False
        computers = self._prefillers or owners
        if not any(node.backlog_tokens < most_backlog for node in computers):
            return False

        hits = _hit_tokens(request, computers)
        cost = (lambda node: node.load - _HIT_WORTH * hits.get(node, 0)) if hits else _LOAD
        node = min(computers, key=cost)
        if node.backlog_tokens >= most_backlog:
            idlest = min(computers, key=lambda node: node.backlog_tokens + node.held_tokens)
            if hits.get(node, 0) > hits.get(idlest, 0):
                node.awaited_by.append(outcome)
                node.held_tokens += request.prompt_tokens - hits[node]
                self._set_aside += 1
                self._weigh(node)
                return True
            node = min((n for n in computers if n.backlog_tokens < most_backlog), key=cost)
        outcome.cached_tokens = hits.get(node, 0)
        self._submit(outcome, node, min(owners, key=_KV_TOKENS) if self._prefillers else node)
        return True

    def _submit(self, outcome: Outcome, computer: QuickNode, owner: QuickNode) -> None:
        request, cached = outcome.request, outcome.cached_tokens
        owner.sequences += 1
        owner.kv_tokens += request.prompt_tokens
        computer.backlog_tokens += request.prompt_tokens - cached
        if request.prefix_ids:
            computer.cache.use(request.prefix_ids)
        self._placements += 1
        self._turns[computer] = self._placements * _TURN
        self._weigh(computer)
        at_s = self._clock.now_s + self._hop_s * (1 if computer is owner else 2)
        computer.receive(QuickJob(outcome, request.prompt_tokens, owner, cached, at_s))

    def _weigh(self, node: QuickNode) -> None:
        ahead = node.backlog_tokens + node.held_tokens
        node.load = ahead + node.kv_tokens // KV_TOKENS + self._turns[node]

    def _computed(self, node: QuickNode, job: QuickJob) -> None:
        outcome, owner = job.outcome, job.owner
        job.at_s = self._clock.now_s + (0.0 if node is owner else self._hop_s)
        outcome.first_token_s = job.at_s + self._hop_s
        node.backlog_tokens -= job.prompt_tokens - outcome.cached_tokens
        if node.awaited_by and node.backlog_tokens < self._most_backlog:
            self._queue.extendleft(reversed(node.awaited_by))
            self._set_aside -= len(node.awaited_by)
            node.awaited_by, node.held_tokens = [], 0
        if outcome.request.output_tokens == 1:
            self._release(owner, outcome, outcome.first_token_s)
        elif node is owner:
            owner.join(job)
        else:
            owner.receive(job)
        self._weigh(node)
        self._flush()

    def _answered(self, node: QuickNode, outcome: Outcome) -> None:
        self._release(node, outcome, self._clock.now_s + self._hop_s)
        self._weigh(node)
        self._flush()

    def _release(self, owner: QuickNode, outcome: Outcome, at_s: float) -> None:
        owner.sequences -= 1
        owner.kv_tokens -= outcome.request.prompt_tokens + outcome.request.output_tokens - 1
        self._end(outcome, at_s)


def _hit_tokens(request: TracedRequest, nodes: list[QuickNode]) -> dict[QuickNode, int]:
    """For the nodes that have any. A prompt's last token is always computed."""
    hits: dict[QuickNode, int] = {}
    for pieces, key in enumerate(request.prefix_ids, 1):
        if not (nodes := [node for node in nodes if key in node.cache.keys]):
            break
        hits |= dict.fromkeys(nodes, min(pieces * PREFIX_TOKENS, request.prompt_tokens - 1))
    return hits

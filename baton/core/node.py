"""What a node says about itself."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton.core.checkpoint import Checkpoint
from baton.core.kv import Fingerprint, KVLayout
from baton.core.packed_ids import max_token_id
from baton.core.request import MAX_BIAS, MAX_CHOICES, REPETITION_PENALTIES, Request


class NodeRole(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


class NodeState(StrEnum):
    READY = "ready"
    STALLED = "stalled"  # has work and makes no progress
    DRAINING = "draining"  # finishes what it has, and takes nothing new
    ISOLATED = "isolated"  # kept for one request, under which other nodes have died
    PAUSED = "paused"
    ASLEEP = "asleep"
    STALE = "stale"  # lacks the cluster's weights


@dataclass(frozen=True, slots=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int
    tile_tokens: int = 0  # that one tile of a picture takes; 0 if the model reads only text

    def validate(self, request: Request) -> str | None:
        """The router has checked all this. A peer's bug must still not reach the model."""
        tokens, params = request.token_ids, request.params
        if not 0 < request.prompt_len <= len(tokens) < request.max_len <= self.max_model_len:
            return f"{len(tokens):,} tokens, growing to {request.max_len:,}, do not fit this node"
        if not 0 < len(set(request.choices)) == len(request.choices) <= MAX_CHOICES:
            return f"it needs from 1 to {MAX_CHOICES} distinct choices"
        if request.media and not self._has_room_for_media(request):
            return "its pictures do not fit its prompt, or this model"
        if not all(phrase.token_ids for phrase in params.bad_words):
            return "a banned phrase is empty"
        if params.reasoning and not (params.reasoning.start and params.reasoning.end):
            return "a tag of the thinking is empty"
        named = [bias.token_id for bias in params.biases] + [
            p.token_ids[-1] for p in params.bad_words
        ]
        if (
            token_id := max([max_token_id(tokens), *params.stop_token_ids, *named])
        ) >= self.vocab_size:
            return f"token id {token_id:,} is outside a vocabulary of {self.vocab_size:,}"
        if (
            max(params.top_k, params.top_logprobs or 0, params.prompt_logprobs or 0)
            > self.vocab_size
        ):
            return "top_k or a count of log-probabilities is larger than the vocabulary"
        shifts = (
            params.presence_penalty,
            params.frequency_penalty,
            *(b.amount for b in params.biases),
        )
        low, high = REPETITION_PENALTIES
        if not (
            all(abs(x) <= MAX_BIAS for x in shifts) and low <= params.repetition_penalty <= high
        ):
            return "a bias or a penalty is out of range"
        return None

    def _has_room_for_media(self, request: Request) -> bool:
        borders: list[int] = []
        for item in request.media:
            tiles = [at for start in item.tile_starts for at in (start, start + self.tile_tokens)]
            borders += item.start, *tiles, item.end
        borders.append(request.prompt_len)
        return self.tile_tokens > 0 and borders == sorted(borders)


@dataclass(frozen=True, slots=True)
class ProcessId:
    """A pid can be reused, and means nothing on another host or in another container."""

    pid: int
    started: float
    scope: str


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """What holds for a whole incarnation, but for its role and the weights in its fingerprint."""

    id: str
    incarnation: str
    role: NodeRole
    host: str
    address: str
    front_pid: int
    ranks: tuple[ProcessId, ...]
    fingerprint: Fingerprint
    limits: Limits
    tokenizer: str = ""
    caches_prefixes: bool = False
    transports: tuple[str, ...] = ()
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    started_unix_s: float = 0.0


@dataclass(frozen=True, slots=True)
class BlockCounts:
    total: int
    free: int
    cached: int
    held: int
    quarantined: int

    @property
    def usage(self) -> float:
        """The share that cannot be reclaimed."""
        return (self.held + self.quarantined) / max(self.total, 1)


@dataclass(frozen=True, slots=True)
class FreeCapacity:
    """What a node could reserve right now."""

    sequences: int
    blocks: int


@dataclass(frozen=True, slots=True)
class PrefillHeadroom:
    """The prompt work that one step could take within the target: either of these, or a blend."""

    tokens: int  # at the start of a prompt
    pairs: int  # of a new token and one before them all


@dataclass(frozen=True, slots=True)
class NodeStatus:
    state: NodeState
    running: int
    waiting: int
    blocks: BlockCounts
    free_capacity: FreeCapacity
    computed_tokens: int
    preemptions: int
    busy_s: float = 0.0
    idle_s: float = 0.0
    hit_tokens: int = 0
    host_hit_tokens: int = 0
    host_blocks: BlockCounts = BlockCounts(0, 0, 0, 0, 0)
    backlog_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    applied_state_number: int = 0
    steps: int = 0
    working_s: float = 0.0
    single_token_step_s: float = 0.0
    started_sequences: int = 0
    queued_in_routers: int = 0
    prefill_headroom: PrefillHeadroom | None = None
    spare_blocks: int = 0
    non_finite_sequences: int = 0


def blocks_to_reserve(request: Request, layout: KVLayout) -> int:
    """The known tokens' blocks, and one for each choice: a lone one may never need it."""
    blocks = layout.blocks_for(len(request.token_ids)) + len(request.choices)
    return blocks if request.choices[1:] else min(blocks, layout.blocks_for(request.max_len))

"""One choice of one request inside an engine, or the prompt that several choices share."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from baton.core.block_hashes import BlockHashes
from baton.core.request import FinishReason, MediaItem, PoolingType, Request
from baton.engine.step import Tile


class Sequence:
    def __init__(self, request: Request, prefill_only: bool = False) -> None:
        """With `prefill_only` it draws each choice's first token, and then waits for its role."""
        self.request = request
        self.token_ids = request.token_ids[:]
        self.prompt_len = request.prompt_len
        self.prefill_only = prefill_only or len(request.choices) > 1
        self.max_len = len(self.token_ids) + 1 if self.prefill_only else request.max_len
        self.is_prepared = request.params.grammar is None
        self.tiles: deque[Tile] | None = None  # in order, until steps have passed them
        # Cached blocks have no hidden states to read.
        params = request.params
        self.may_skip = params.prompt_logprobs is None and params.pooling is not PoolingType.MEAN

        self.row = -1  # its place in the runner's tables
        self.blocks: list[int] = []
        # Until a fork: a block for each choice, and a row for each but one.
        self.spare_blocks: list[int] = []
        self.spare_rows: list[int] = []
        self.blocks_told = 0  # how many of `blocks` the runner knows
        self.blocks_named = 0  # and the prefix cache
        self.hashes: BlockHashes | None = None
        self.borrowed: int | None = None  # a block that its first step copies into its last
        self.num_computed_tokens = 0  # tokens whose KV is written, or will be by a launched step
        self._taken_up = 0  # where its own steps began
        self.unseen = 0  # tokens that launched steps will sample
        self.steps_in_flight = 0
        self.released = False

        self.computed_prompt_tokens = 0
        self.preemptions = 0

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) + self.unseen

    @property
    def wanted(self) -> int:
        """Tokens to compute before the next can be sampled. Nothing follows the very last."""
        known = self.num_known_tokens
        return known - self.num_computed_tokens if known < self.max_len and self.is_prepared else 0

    @property
    def continues(self) -> bool:
        """Whether its own step computed the token before the next."""
        return self.num_computed_tokens > self._taken_up

    def take_up(self, computed: int) -> None:
        """Goes on from KV that a peer or the cache supplied."""
        self.num_computed_tokens = self._taken_up = computed

    @property
    def cached_tokens(self) -> int:
        """At its first token: those of the prompt that this node did not have to compute."""
        return max(self.prompt_len - self.computed_prompt_tokens, 0)

    @property
    def uncomputed_media(self) -> list[MediaItem]:
        """The pictures that it has yet to compute, in whole or in part."""
        return [item for item in self.request.media if item.end > self.num_computed_tokens]

    @property
    def lacks_tiles(self) -> bool:
        return self.tiles is None and bool(self.uncomputed_media)

    def pass_tiles(self, start: int, end: int) -> list[Tile]:
        """Those that a span touches. It lets go of all that no later span will."""
        tiles, passed = self.tiles, []
        while tiles and tiles[0].end <= end:
            passed.append(tiles.popleft())
        if tiles and tiles[0].start < end:
            passed.append(tiles[0])
        return [tile for tile in passed if tile.end > start]

    @property
    def num_forks(self) -> int:
        """How many choices it will be forked into on this node."""
        return len(self.request.choices) if self.spare_rows else 0

    def take(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        own = len(blocks) - self.num_forks
        self.blocks, self.spare_blocks = blocks[:own], blocks[own:]

    def branch(self, choice: int) -> "Sequence":
        return Sequence(replace(self.request, choices=(choice,)))

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if len(self.token_ids) >= self.max_len:
            return FinishReason.LENGTH
        return FinishReason.STOP if token_id in self.request.params.stop_token_ids else None

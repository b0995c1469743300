"""Decides which tiles each step encodes, and which of their features the runner keeps."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from baton.core.errors import BatonError
from baton.core.node import Limits
from baton.core.request import Tile
from baton.core.settings import DEFAULT_ENCODER_BUDGET, EngineSettings
from baton.core.units import ceil_div
from baton.engine.sequence import Sequence
from baton.engine.step import EncoderInput, EncoderTask
from baton.multimodal.processor import MultiModalProcessor

PAGE_TOKENS = 16  # the encoder cache is given out in pages of this size
ZERO_PAGE = 0  # is never given out, so its features stay zero


class EncoderLimits(NamedTuple):
    """The sizes, in tokens, on which a node's scheduler and its runners agree."""

    max_tile_tokens: int = 0
    budget_tokens: int = 0  # that one step encodes
    cache_tokens: int = 0
    is_bidirectional: bool = False  # then a chunk cannot end inside a tile

    @classmethod
    def of(
        cls, processor: MultiModalProcessor | None, settings: EngineSettings, limits: Limits
    ) -> Self:
        if not processor:
            return cls()
        largest = min(processor.max_tile_tokens, limits.max_model_len)
        step_tokens = limits.max_num_batched_tokens
        if processor.is_bidirectional and step_tokens < largest:
            raise BatonError(
                f"--max-num-batched-tokens is {step_tokens:,}, but this model computes an image's "
                f"{largest:,} tokens in one step; raise it, or pass --language-model-only"
            )
        budget = settings.max_num_encoder_tokens or min(DEFAULT_ENCODER_BUDGET, step_tokens)
        cache_tokens = max(settings.max_encoder_cache, largest, budget)
        return cls(largest, budget, cache_tokens, processor.is_bidirectional)

    @property
    def num_pages(self) -> int:
        """The pages of the cache, with the zero page."""
        return 1 + ceil_div(self.cache_tokens, PAGE_TOKENS)


NO_ENCODER = EncoderLimits()


class LoadedTile(NamedTuple):
    """A tile of a sequence, with its pixels."""

    key: bytes  # equal for the same tile in any request
    tile: Tile
    pixels: bytes


@dataclass
class _Unfinished:
    """A tile above the budget, which the runner encodes a few layers at a time."""

    sequence: Sequence
    key: bytes
    task: EncoderTask  # the last that was scheduled


class EncoderCacheManager:
    """Keeps each sequence's tiles until they are computed, and their features by LRU.

    The features themselves are a tensor in each rank's `EncoderRunner`. Steps run in order, so a
    step may evict whatever it does not read itself.
    """

    def __init__(self, limits: EncoderLimits = NO_ENCODER) -> None:
        self._limits = limits
        self._pages = OrderedDict[bytes, tuple[int, ...]]()  # by key, least recently used first
        self._free_pages = list(range(ZERO_PAGE + 1, limits.num_pages))
        self._tiles: dict[Sequence, deque[LoadedTile]] = {}  # in order of position
        self._unfinished: _Unfinished | None = None
        # The step that is being built.
        self._tasks: list[EncoderTask] = []
        self._inputs: list[EncoderInput] = []
        self._used_keys = set[bytes]()
        self._spent_tokens = 0

    def lacks_tiles(self, sequence: Sequence) -> bool:
        """Whether the sequence has media to compute, and waits for `set_tiles`."""
        return sequence not in self._tiles and bool(sequence.uncomputed_media)

    def set_tiles(self, sequence: Sequence, tiles: Iterable[LoadedTile]) -> None:
        """Supplies the tiles of the sequence's `uncomputed_media`, in order."""
        if (pending := deque(tiles)) and not sequence.released:
            self._tiles[sequence] = pending

    def drop_tiles(self, sequence: Sequence) -> None:
        self._tiles.pop(sequence, None)
        if self._unfinished and self._unfinished.sequence is sequence:
            self._free_pages += self._pages.pop(self._unfinished.key)
            self._unfinished = None

    def fit_chunk(self, sequence: Sequence, size: int, max_size: int, is_shared: bool) -> int:
        """Has the next step encode the tiles of the sequence's next `size` tokens, if it can.

        Returns the size of the chunk that has all its features, up to `max_size`. That is above 0
        unless the step `is_shared` with other spans, which a large tile must not hold up.
        """
        start = sequence.num_computed_tokens
        end = start + size
        for loaded in self._tiles.get(sequence, ()) if size else ():
            tile = loaded.tile
            if tile.start >= end:
                break
            if tile.end <= start:
                continue
            if self._limits.is_bidirectional and tile.end > end:
                if tile.start > start or tile.end > start + max_size:
                    return max(tile.start - start, 0)
                end = tile.end
            if not self._provide(sequence, loaded, is_shared):
                return max(tile.start - start, 0)
        return end - start

    def schedule_span(self, sequence: Sequence, start: int, end: int) -> None:
        """Tells the next step where the features of these positions are."""
        tiles = self._tiles.get(sequence)
        while tiles and (tile := tiles[0].tile).start < end:
            if tile.end > start:
                pages = self._pages[tiles[0].key]
                self._inputs.append(EncoderInput(sequence.rows[0], tile.start, tile.end, pages))
            if tile.end > end:  # the next span needs the rest of it
                break
            tiles.popleft()

    def take_step_work(self) -> tuple[tuple[EncoderTask, ...], tuple[EncoderInput, ...]]:
        """Returns what the next step encodes, and the features that it reads."""
        if not (self._tasks or self._used_keys):  # as in most steps
            return (), ()
        work = tuple(self._tasks), tuple(self._inputs)
        self._tasks, self._inputs, self._used_keys, self._spent_tokens = [], [], set(), 0
        return work

    def reset(self) -> None:
        """Forgets all features, because the weights or the runner have changed."""
        self._unfinished = None
        while self._pages:
            self._free_pages += self._pages.popitem()[1]

    def _provide(self, sequence: Sequence, loaded: LoadedTile, is_shared: bool) -> bool:
        """Returns whether the next step will have the tile's features."""
        key, unfinished = loaded.key, self._unfinished
        if key not in self._pages or (unfinished and unfinished.key == key):
            if unfinished and not self._continue(unfinished, is_shared):
                return False
            if key not in self._pages and not self._begin(sequence, loaded, is_shared):
                return False
        self._pages.move_to_end(key)
        self._used_keys.add(key)
        return True

    def _begin(self, sequence: Sequence, loaded: LoadedTile, is_shared: bool) -> bool:
        """Starts on a tile, if the budget and the cache allow. Returns whether it is finished."""
        tokens, budget = loaded.tile.num_tokens, self._limits.budget_tokens
        if self._spent_tokens and self._spent_tokens + tokens > budget:
            return False
        if (pages := self._allocate(ceil_div(tokens, PAGE_TOKENS))) is None:
            return False
        self._pages[loaded.key] = pages
        self._spent_tokens += tokens
        done = 1 / ceil_div(tokens, budget) if is_shared else 1.0
        task = EncoderTask(loaded.tile, pages, loaded.pixels, done)
        self._tasks.append(task)
        if done < 1:
            self._unfinished = _Unfinished(sequence, loaded.key, task)
        return done == 1

    def _continue(self, unfinished: _Unfinished, is_shared: bool) -> bool:
        """Goes on with a tile above the budget. Returns whether it is finished."""
        if self._spent_tokens:
            return False
        budget, done = self._limits.budget_tokens, 1.0
        if is_shared:  # else it spends nothing, so that the step is sure to get a span
            parts = ceil_div(unfinished.task.tile.num_tokens, budget)
            self._spent_tokens, done = budget, (round(unfinished.task.done * parts) + 1) / parts
        unfinished.task = unfinished.task._replace(pixels=None, done=done)
        self._tasks.append(unfinished.task)
        if done == 1:
            self._unfinished = None
            self._pages.move_to_end(unfinished.key)
        return done == 1

    def _allocate(self, count: int) -> tuple[int, ...] | None:
        """Takes pages from the oldest features that the next step does not read."""
        used_pages = sum(len(self._pages[key]) for key in self._used_keys)
        if used_pages + count >= self._limits.num_pages:
            return None
        while len(self._free_pages) < count:
            oldest = next(key for key in self._pages if key not in self._used_keys)
            self._free_pages += self._pages.pop(oldest)
        return tuple(self._free_pages.pop() for _ in range(count))

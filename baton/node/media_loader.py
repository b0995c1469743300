"""Gets a sequence the pixels that it has to compute: from a cache, or by way of a router.

A state machine. The node asks all its routers for a digest, since a prefill node does not know
whose request it computes, and it asks again at every tick, since an upload may fail.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from baton.core.messages import MediaRequest, MediaUpload
from baton.core.request import MediaItem
from baton.engine.encoder_cache import EncoderCacheManager, Tile
from baton.engine.outcomes import SequenceFailed
from baton.engine.sequence import Sequence
from baton.node.events import (
    CancelPreprocess,
    Event,
    PrepareSequence,
    PreprocessDone,
    PreprocessMedia,
    Received,
    Tick,
)

Pixels = tuple[bytes, ...]  # of each tile

# For a file to arrive and be decoded.
MEDIA_TIMEOUT_S = 120.0


class PixelCache:
    """Drops the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self._spare_bytes = self._max_bytes = max_bytes
        self._pixels: OrderedDict[bytes, Pixels] = OrderedDict()

    def get(self, digest: bytes) -> Pixels | None:
        if digest in self._pixels:
            self._pixels.move_to_end(digest)
        return self._pixels.get(digest)

    def put(self, digest: bytes, pixels: Pixels) -> None:
        size_bytes = sum(map(len, pixels))
        if size_bytes <= self._max_bytes and digest not in self._pixels:
            self._pixels[digest] = pixels
            self._spare_bytes -= size_bytes
            while self._spare_bytes < 0:
                self._spare_bytes += sum(map(len, self._pixels.popitem(last=False)[1]))


@dataclass
class _Order:
    """A file that the node is waiting for."""

    item: MediaItem
    sequences: dict[Sequence, None] = field(default_factory=dict)
    has_arrived: bool = False
    age_s: float = 0.0


class MediaLoader:
    """Ends each `gather` with a `PrepareSequence`, or a `SequenceFailed` whose sequence the caller must release."""

    def __init__(
        self, tile_tokens: int, cache_bytes: int, encoder_cache: EncoderCacheManager
    ) -> None:
        self._tile_tokens = tile_tokens
        self._encoder_cache = encoder_cache
        self._cache = PixelCache(cache_bytes)
        self._orders: dict[bytes, _Order] = {}
        # A waiting sequence keeps what it has been given, whatever the cache drops.
        self._gathered: dict[Sequence, dict[bytes, Pixels | None]] = {}

    def gather(
        self, sequence: Sequence
    ) -> Iterator[MediaRequest | PrepareSequence | SequenceFailed]:
        """It may be called again for one that was preempted meanwhile, and needs more."""
        gathered = self._gathered.setdefault(sequence, {})
        for item in sequence.uncomputed_media:
            if item.digest not in gathered:
                gathered[item.digest] = self._cache.get(item.digest)
            if gathered[item.digest] is None:
                if item.digest not in self._orders:
                    self._orders[item.digest] = _Order(item)
                    yield MediaRequest(item.digest)
                self._orders[item.digest].sequences[sequence] = None
        yield from self._finish_if_whole(sequence)

    def handle(
        self, event: Event
    ) -> Iterator[
        MediaRequest | PreprocessMedia | CancelPreprocess | PrepareSequence | SequenceFailed
    ]:
        match event:
            case Received(_, MediaUpload(digest, data)):
                if (order := self._orders.get(digest)) and not order.has_arrived:
                    order.has_arrived = True
                    yield PreprocessMedia(order.item, data)
            case PreprocessDone(digest, _, str(error)) if digest in self._orders:
                yield from self._fail(self._close(digest), f"a file cannot be read: {error}", True)
            case PreprocessDone(digest, pixels, None):
                self._cache.put(digest, pixels)
                for sequence in self._close(digest) if digest in self._orders else ():
                    self._gathered[sequence][digest] = pixels
                    yield from self._finish_if_whole(sequence)
            case Tick(elapsed_s):
                yield from self._tick(elapsed_s)

    def _tick(self, elapsed_s: float) -> Iterator[MediaRequest | CancelPreprocess | SequenceFailed]:
        self._gathered = {s: found for s, found in self._gathered.items() if not s.released}
        for digest, order in list(self._orders.items()):
            order.age_s += elapsed_s
            if order.age_s >= MEDIA_TIMEOUT_S or not self._waiting_for(order):
                reason = f"a file was not uploaded and decoded within {MEDIA_TIMEOUT_S:.0f} s"
                yield from self._fail(self._close(digest), reason, False)
                if order.has_arrived:
                    yield CancelPreprocess(digest)
            elif not order.has_arrived:
                yield MediaRequest(digest)

    def _waiting_for(self, order: _Order) -> list[Sequence]:
        return [s for s in order.sequences if s in self._gathered and not s.released]

    def _close(self, digest: bytes) -> list[Sequence]:
        return self._waiting_for(self._orders.pop(digest))

    def _fail(
        self, sequences: Iterable[Sequence], reason: str, is_permanent: bool
    ) -> Iterator[SequenceFailed]:
        for sequence in sequences:
            del self._gathered[sequence]
            yield SequenceFailed(sequence, reason, is_permanent)

    def _finish_if_whole(self, sequence: Sequence) -> Iterator[PrepareSequence | SequenceFailed]:
        gathered = self._gathered[sequence]
        if None in gathered.values():
            return
        tiles = deque[Tile]()
        for item in sequence.request.media:
            if pixels := gathered.get(item.digest):
                if len(pixels) != len(item.tile_starts):
                    reason = f"a file makes {len(pixels)} tiles, not {len(item.tile_starts)}"
                    yield from self._fail([sequence], reason, True)
                    return
                for index, start in enumerate(item.tile_starts):
                    name = item.digest + index.to_bytes(4)
                    tiles.append(Tile(name, pixels[index], start, start + self._tile_tokens))
        del self._gathered[sequence]
        self._encoder_cache.set_tiles(sequence, tiles)
        yield PrepareSequence(sequence)

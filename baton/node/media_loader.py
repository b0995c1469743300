"""Gets the preprocessed pixels of a sequence's images and videos, from a cache or from a router.

The node asks all its routers for a file, because a prefill node does not know which router owns
a request. It asks again at every tick, because an upload may fail.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cachetools import LRUCache

from baton.core.messages import MediaRequest, MediaUpload, file_error_prefix
from baton.core.request import MediaItem
from baton.engine.encoder_cache import LoadedTile
from baton.engine.outcomes import SequenceFailed
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.multimodal.processor import Pixels
from baton.node.event_bus import Effects, EventBus
from baton.node.events import (
    CancelPreprocess,
    PrepareSequence,
    PreprocessDone,
    PreprocessMedia,
    Tick,
)
from baton.node.internal_events import Broadcast, EngineOutcomes

# The time that a file has to arrive and be preprocessed.
MEDIA_TIMEOUT_S = 120.0


@dataclass
class _PendingFile:
    """A file that the node has requested, with the sequences that wait for it."""

    item: MediaItem
    sequences: dict[Sequence, None] = field(default_factory=dict)  # an ordered set
    has_arrived: bool = False
    age_s: float = 0.0


class MediaLoader:
    """Fetches and preprocesses each file once, for all the sequences that need it."""

    def __init__(self, scheduler: Scheduler, cache_bytes: int) -> None:
        self._scheduler = scheduler
        self._cache = LRUCache[bytes, Pixels](cache_bytes, _size_bytes)
        self._pending: dict[bytes, _PendingFile] = {}  # by digest
        # A waiting sequence keeps the pixels that it has so far, even if the cache evicts them.
        self._loaded: dict[Sequence, dict[bytes, Pixels | None]] = {}

    def register(self, bus: EventBus) -> None:
        bus.on_message(MediaUpload, self._on_upload)
        bus.on_event(PreprocessDone, self._on_preprocess_done)
        bus.on_event(Tick, self._on_tick)

    def load(self, sequence: Sequence) -> Effects:
        """Starts to load a sequence's media. It ends in `PrepareSequence`, or fails the sequence.

        It is called again for a sequence that was preempted meanwhile and needs more files.
        """
        loaded = self._loaded.setdefault(sequence, {})
        for item in sequence.uncomputed_media:
            if item.digest not in loaded:
                loaded[item.digest] = self._cache.get(item.digest)
            if loaded[item.digest] is None:
                if item.digest not in self._pending:
                    self._pending[item.digest] = _PendingFile(item)
                    yield Broadcast(MediaRequest(item.digest))
                self._pending[item.digest].sequences[sequence] = None
        yield from self._prepare_if_loaded(sequence)

    def _on_upload(self, _: str, upload: MediaUpload) -> Effects:
        if (pending := self._pending.get(upload.digest)) and not pending.has_arrived:
            pending.has_arrived = True
            yield PreprocessMedia(pending.item, upload.data)

    def _on_preprocess_done(self, done: PreprocessDone) -> Effects:
        pending = self._pending.pop(done.digest, None)
        sequences = self._waiting_for(pending) if pending else []
        if done.error is not None:
            reason = f"{file_error_prefix(done.digest)}a file cannot be read: {done.error}"
            yield from self._fail(sequences, reason)
            return
        if _size_bytes(done.pixels) <= self._cache.maxsize:
            self._cache[done.digest] = done.pixels
        for sequence in sequences:
            self._loaded[sequence][done.digest] = done.pixels
            yield from self._prepare_if_loaded(sequence)

    def _on_tick(self, tick: Tick) -> Effects:
        self._loaded = {s: loaded for s, loaded in self._loaded.items() if not s.released}
        for digest, pending in list(self._pending.items()):
            pending.age_s += tick.elapsed_s
            sequences = self._waiting_for(pending)
            if pending.age_s >= MEDIA_TIMEOUT_S or not sequences:
                del self._pending[digest]
                reason = f"a file was not uploaded and decoded within {MEDIA_TIMEOUT_S:.0f} s"
                yield from self._fail(sequences, reason, is_permanent=False)
                if pending.has_arrived:
                    yield CancelPreprocess(digest)
            elif not pending.has_arrived:
                yield Broadcast(MediaRequest(digest))

    def _waiting_for(self, pending: _PendingFile) -> list[Sequence]:
        return [s for s in pending.sequences if s in self._loaded and not s.released]

    def _fail(
        self, sequences: Iterable[Sequence], reason: str, is_permanent: bool = True
    ) -> Effects:
        for sequence in sequences:
            del self._loaded[sequence]
            self._scheduler.release(sequence)
            yield EngineOutcomes([SequenceFailed(sequence, reason, is_permanent)])

    def _prepare_if_loaded(self, sequence: Sequence) -> Effects:
        loaded = self._loaded[sequence]
        if None in loaded.values():
            return
        tiles = []
        for item in sequence.request.media:
            if (pixels := loaded.get(item.digest)) is not None:
                if [*map(len, pixels)] != [tile.size_bytes for tile in item.tiles]:
                    reason = "a file does not have the size that the router measured"
                    yield from self._fail([sequence], reason)
                    return
                for index, tile in enumerate(item.tiles):
                    tiles.append(LoadedTile(item.digest + index.to_bytes(4), tile, pixels[index]))
        del self._loaded[sequence]
        self._scheduler.encoder_cache.set_tiles(sequence, tiles)
        yield PrepareSequence(sequence)


def _size_bytes(pixels: Pixels) -> int:
    return sum(map(len, pixels))

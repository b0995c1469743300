"""Cuts a node's pictures into tiles in worker processes, where a decoder can crash alone."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future

from baton.core.errors import MediaError, RequestError
from baton.core.request import Media
from baton.media import images, videos
from baton.media.tiling import Tiling
from baton.sandbox.pool import Call, Pool
from baton.sandbox.protocol import Budget
from baton.sandbox.workers import ForkServer, WorkerError

Pixels = tuple[bytes, ...]  # of each tile

IMAGE = Budget(20.0, 448 << 20)
VIDEO = Budget(100.0, 448 << 20)  # every frame up to the last that is wanted gets decoded


class TileWorker:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        images.load_decoders()
        videos.load_decoders()

    def cut(self, item: Media, data: bytes) -> Pixels:
        try:
            return self._tiling.cut(item, data)
        except MediaError as error:
            raise RequestError(str(error)) from error


class Cutter:
    """One thread makes all the calls. Videos have their own workers, so no image waits for one."""

    def __init__(self, tiling: Tiling | None) -> None:
        self._pools = None
        if tiling:
            server = ForkServer(TileWorker, tiling)
            self._pools = Pool(server, 4), Pool(server, 2)
        self._calls: dict[bytes, Call[Pixels]] = {}

    def start(self, item: Media, data: bytes, tell: Callable[[Pixels, str | None], None]) -> None:
        """`tell` gets the tiles or an error, on any thread, unless the work is stopped."""
        if not self._pools:
            tell((), "this model reads only text")
            return

        def finish(future: Future[Pixels]) -> None:
            try:
                tell(future.result(), None)
            except CancelledError:
                pass
            except WorkerError as error:
                tell((), f"its decoder {error.reason}")
            except Exception as error:  # whatever a file does fails only its requests
                tell((), str(error))

        pool, budget = (self._pools[1], VIDEO) if item.frames else (self._pools[0], IMAGE)
        self._calls = {key: call for key, call in self._calls.items() if not call.future.done()}
        call = self._calls[item.digest] = pool.submit(budget, TileWorker.cut, item, data)
        call.future.add_done_callback(finish)

    def stop(self, digest: bytes) -> None:
        if call := self._calls.pop(digest, None):
            call.cancel()

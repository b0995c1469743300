"""Preprocesses a node's media in sandboxed processes, where a decoder can crash alone."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future

from baton.checkpoint.config import ModelConfig
from baton.core.errors import MediaError, RequestError
from baton.core.request import MediaItem
from baton.multimodal import images, videos
from baton.multimodal.processor import Pixels
from baton.multimodal.registry import processor_for, reads_media
from baton.sandbox.pool import SandboxCall, SandboxPool
from baton.sandbox.process import ForkServer, SandboxError
from baton.sandbox.protocol import CallBudget

IMAGE_BUDGET = CallBudget(20.0, 448 << 20)
VIDEO_BUDGET = CallBudget(100.0, 448 << 20)  # every frame up to the last sampled one is decoded
_RESULT_COPIES = 4  # a worker holds the tiles, and encodes them twice into buffers that overgrow


class PreprocessWorker:
    """Runs in a sandboxed process, and turns a media file into tiles."""

    def __init__(self, model_config: ModelConfig) -> None:
        processor = processor_for(model_config)
        assert processor
        self._processor = processor
        images.load_decoders()
        videos.load_decoders()

    def preprocess(self, item: MediaItem, data: bytes) -> Pixels:
        try:
            return self._processor.preprocess(item, data)
        except MediaError as error:
            raise RequestError(str(error)) from error


class PreprocessPool:
    """Runs `PreprocessWorker`s for a node. It is not thread-safe.

    Videos have their own workers, so that no image waits for a video.
    """

    def __init__(self, model_config: ModelConfig) -> None:
        self._pools = None
        if reads_media(model_config):
            server = ForkServer(PreprocessWorker, model_config)
            self._pools = SandboxPool(server, 4), SandboxPool(server, 2)
            self._pools[0].start()
        self._calls: dict[bytes, SandboxCall[Pixels]] = {}

    def start(
        self, item: MediaItem, data: bytes, on_done: Callable[[Pixels, str | None], None]
    ) -> None:
        """Starts on a file. Unless stopped, `on_done` gets tiles or an error on any thread."""
        if not self._pools:
            on_done((), "this model reads only text")
            return

        def finish(future: Future[Pixels]) -> None:
            try:
                on_done(future.result(), None)
            except CancelledError:
                pass
            except SandboxError as error:
                on_done((), f"its decoder {error.reason}")
            except Exception as error:  # whatever a file does fails only its requests
                on_done((), str(error))

        pool, budget = (
            (self._pools[1], VIDEO_BUDGET) if item.frames else (self._pools[0], IMAGE_BUDGET)
        )
        # The tiles' size comes on top. The context's length bounds it, whatever the file is.
        size_bytes = sum(tile.size_bytes for tile in item.tiles)
        memory_bytes = budget.memory_bytes + _RESULT_COPIES * size_bytes
        budget = CallBudget(budget.cpu_s, memory_bytes, budget.result_bytes + size_bytes)
        self._calls = {key: call for key, call in self._calls.items() if not call.future.done()}
        call = self._calls[item.digest] = pool.submit(
            budget, PreprocessWorker.preprocess, item, data
        )
        call.future.add_done_callback(finish)

    def stop(self, digest: bytes) -> None:
        """Cancels the work on the file with this digest, if there is any."""
        if call := self._calls.pop(digest, None):
            call.cancel()

"""Samples a video's frames without decoding it, and then decodes the sampled ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from baton.core.errors import MediaError
from baton.multimodal.images import check_pixels

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg also reads playlists, and would open the files and addresses that they name.
_CONTAINERS = "mov,matroska,avi"
# A node decodes every frame up to the last that it needs. This is five minutes of 1080p.
MAX_DECODED_PIXELS = 1920 * 1080 * 30 * 300
MAX_DECODED_FRAMES = 100_000
_MAX_FRAME_PIXELS = 8192 * 4352  # whatever a header said: a stream may change its size midway


class SampledFrames(NamedTuple):
    """The frames of a video that the model will see."""

    duration_s: float
    frames: tuple[int, ...]  # their numbers, in the order that they are shown
    times_s: tuple[float, ...]


def load_decoders() -> None:
    """Loads PyAV before workers fork, so that it does not count against a budget."""
    with suppress(ImportError):
        import_module("av")


def sample_frames(data: bytes, max_frames: int, max_pixels: int) -> SampledFrames:
    """Picks one frame per second, up to `max_frames`, from the middles of equal intervals."""
    with _open(data) as container:
        stream = container.streams.video[0]
        width, height = stream.codec_context.width, stream.codec_context.height
        check_pixels(width, height, min(max_pixels, _MAX_FRAME_PIXELS))
        max_decoded = min(MAX_DECODED_PIXELS // max(width * height, 1), MAX_DECODED_FRAMES)
        times_s: list[float] = []
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                ticks = packet.dts if packet.pts is None else packet.pts
                times_s.append(float((ticks or 0) * (stream.time_base or 0)))
            if len(times_s) > max_decoded:
                raise MediaError(f"at {width} x {height}, a video may have {max_decoded:,} frames")
    if not times_s:
        raise MediaError("the video has no frames")
    times_s.sort()
    total = len(times_s)
    duration_s = (times_s[-1] - times_s[0]) * total / max(total - 1, 1)
    count = max(min(round(duration_s), max_frames, total), 1)
    frames = tuple((2 * interval + 1) * total // (2 * count) for interval in range(count))
    return SampledFrames(duration_s, frames, tuple(times_s[frame] - times_s[0] for frame in frames))


def read(data: bytes, frames: Sequence[int]) -> Iterator[Image.Image]:
    """Yields these frames, rotated upright, one at a time."""
    with _open(data) as container:
        stream = container.streams.video[0]
        stream.codec_context.options = {"max_pixels": str(_MAX_FRAME_PIXELS)}
        stream.codec_context.thread_count = 1  # stacks count against a worker's budget
        for number, frame in enumerate(container.decode(stream)):
            if number in frames:
                image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
                yield image.rotate(frame.rotation, expand=True)
            if number == frames[-1]:
                return
    raise MediaError("the video is broken: it ends early")


@contextmanager
def _open(data: bytes) -> Iterator["InputContainer"]:
    try:
        import av
    except ImportError as error:
        raise MediaError("video needs PyAV on the server: install baton-serve[video]") from error
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(_MAX_FRAME_PIXELS)}
    try:
        with av.open(BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise MediaError("the file has no video in it")
            yield container
    except MediaError:
        raise
    except Exception as error:  # FFmpeg's, or whichever PyAV makes of a stream with no decoder
        reason = getattr(error, "strerror", error)
        raise MediaError(f"it is not a whole MP4, MOV, WebM, MKV or AVI video: {reason}") from error

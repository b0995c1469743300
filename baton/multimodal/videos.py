"""Measures a video without decoding all of it, and decodes the frames that were sampled."""

from collections import Counter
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
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

# FFmpeg also reads playlists, and would open the files and addresses that they name.
_CONTAINERS = "mov,matroska,avi"
# A node decodes every frame up to the last that it needs. This is five minutes of 1080p.
MAX_DECODED_PIXELS = 1920 * 1080 * 30 * 300
MAX_DECODED_FRAMES = 100_000
_MAX_FRAME_PIXELS = 8192 * 4352  # whatever a header said: a stream may change its size midway
_DEFAULT_FPS = 24  # what transformers assumes
# Some packets give no picture, such as VP8's hidden frames and those before the first key frame.
_MIN_DECODED_SHARE = 0.9


class VideoInfo(NamedTuple):
    """What a processor knows of a video when it samples frames."""

    width: int  # once it is upright
    height: int
    fps: float  # the average rate
    times_s: Sequence[float]  # of every frame in the order that they are shown, from 0

    @property
    def num_frames(self) -> int:
        return len(self.times_s)

    @property
    def has_constant_rate(self) -> bool:
        """Whether `fps` gives each frame's time to within half a frame, or frames have no times."""
        errors = (abs(time_s * self.fps - number) for number, time_s in enumerate(self.times_s))
        return not self.times_s[-1] or max(errors) <= 0.5

    @property
    def duration_s(self) -> float:
        return self.times_s[-1] * self.num_frames / max(self.num_frames - 1, 1)


def load_decoders() -> None:
    """Loads PyAV before workers fork, so that it does not count against a budget."""
    with suppress(ImportError):
        import_module("av")


def measure(data: bytes, max_pixels: int) -> VideoInfo:
    """Reads every frame's time. It decodes only the first frame, for the upright size."""
    with _open(data) as container:
        stream = container.streams.video[0]
        width, height = stream.codec_context.width, stream.codec_context.height
        check_pixels(width, height, min(max_pixels, _MAX_FRAME_PIXELS))
        max_decoded = min(MAX_DECODED_PIXELS // max(width * height, 1), MAX_DECODED_FRAMES)
        fps = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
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
    width, height = _upright_size(data)
    check_pixels(width, height, max_pixels)
    video = VideoInfo(width, height, fps, [time_s - times_s[0] for time_s in times_s])
    if video.has_constant_rate:
        return video
    # The stated rate may then be anything, such as the 1,000 ticks a second of a WebM's clock.
    return video._replace(fps=video.num_frames / video.duration_s)


def _upright_size(data: bytes) -> tuple[int, int]:
    with _open(data) as container:
        _limit_decoder(stream := container.streams.video[0])
        for frame in container.decode(stream):
            size = frame.width, frame.height
            return size[::-1] if frame.rotation % 180 == 90 else size
    raise MediaError("the video is broken: none of its frames can be decoded")


def read(data: bytes, frames: Sequence[int]) -> Iterator[Image.Image]:
    """Yields these frames, rotated upright, one at a time. `frames` never decrease.

    If the decoder gives a few frames less than `measure` counted, its last stands in for them.
    """
    counts, number = Counter(frames), -1
    with _open(data) as container:
        stream = container.streams.video[0]
        _limit_decoder(stream)
        for number, frame in enumerate(container.decode(stream)):
            if repeats := counts.pop(number, 0):
                yield from [_upright(frame)] * repeats
            if not counts:
                return
        if number + 1 < _MIN_DECODED_SHARE * (frames[-1] + 1):
            raise MediaError("the video is broken: it ends early")
        yield from [_upright(frame)] * counts.total()


def _upright(frame: "VideoFrame") -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
    return image.rotate(frame.rotation, expand=True)


def _limit_decoder(stream: "VideoStream") -> None:
    stream.codec_context.options = {"max_pixels": str(_MAX_FRAME_PIXELS)}
    stream.codec_context.thread_count = 1  # stacks count against a worker's budget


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

"""The interface through which a vision family says how files become tokens and pixels."""

from abc import ABC, abstractmethod
from itertools import islice
from typing import NamedTuple

from PIL import Image

from baton.checkpoint.config import ModelConfig
from baton.core.errors import MediaError
from baton.core.request import MediaItem, Tile
from baton.multimodal import images, videos

Pixels = tuple[bytes, ...]  # of each tile: [num_frames, height, width, 3] in RGB


class MediaLayout(NamedTuple):
    """How one image or video appears in a prompt."""

    text: str  # replaces the template's marker. It has one placeholder token for each tile
    tiles: tuple[Tile, ...]  # the router fills in their `start`
    frames: tuple[int, ...] = ()  # of a video: those of each tile in turn. The last may repeat


class MultiModalProcessor(ABC):
    """Lays out a family's images and videos in the router, and makes their pixels on a node.

    It never loads torch. Pixels stay in 8 bits until the model normalizes them on its device.
    Any method may raise `MediaError` for a file that the family cannot take.
    """

    image_token: str  # the placeholder that an image's features replace
    video_token: str | None = None
    # The texts with which a chat template may mark an image or a video.
    image_markers: tuple[str, ...]
    video_markers: tuple[str, ...] = ()
    template_needs_parts = False  # whether it cannot take a message's content as one string
    template_knows_video = True  # otherwise it gets a video as an image, and marks it as one
    # Whether a layout's first and last text is tokenized together with the prompt's text around it.
    joins_prompt_text = True
    resample = Image.Resampling.BICUBIC
    max_tile_tokens: int
    is_bidirectional = False  # whether each token of a tile attends to the tile's later tokens too

    @abstractmethod
    def __init__(self, model_config: ModelConfig) -> None:
        """Reads config.json and the processor's own files."""

    @abstractmethod
    def image_layout(self, width: int, height: int, in_detail: bool) -> MediaLayout:
        """Lays out an image of this upright size. `in_detail` is False for `"detail": "low"`."""

    def video_layout(self, video: videos.VideoInfo, max_frames: int) -> MediaLayout:
        """Samples up to `max_frames` of a video's frames, and lays them out."""
        raise MediaError("this model takes images, but no video")

    @abstractmethod
    def sample_tile(self, num_tokens: int) -> Tile:
        """Returns the costliest tile of about this many tokens, for warm-ups and memory profiles.

        A family whose tiles have one size returns that.
        """

    def preprocess(self, item: MediaItem, data: bytes) -> Pixels:
        """Decodes the file. By default an image is one tile, and a frame is scaled to its tile."""
        if not item.frames:
            [tile] = item.tiles
            image, _ = images.read(data, lambda *_: (tile.width, tile.height), self.resample)
            return (image.tobytes(),)
        frames = zip(videos.read(data, item.frames), item.times_s, strict=True)
        return tuple(
            b"".join(
                self.prepare_frame(frame, time_s, tile).tobytes()
                for frame, time_s in islice(frames, tile.num_frames)
            )
            for tile in item.tiles
        )

    def prepare_frame(self, frame: Image.Image, time_s: float, tile: Tile) -> Image.Image:
        """Returns a video's frame in the size of its tile. It must not change `frame`."""
        return frame.resize((tile.width, tile.height), self.resample)

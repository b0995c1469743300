"""Checks, names and counts a request's images and videos, and places them in its prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import MediaError, RequestError
from baton.core.request import MediaItem
from baton.core.settings import RouterSettings
from baton.multimodal import images, videos
from baton.multimodal.idefics3 import Idefics3Processor
from baton.sandbox.fork_server import set_current_field
from router.inputs.media.links import MediaLink, check_size, decode_data_url


@dataclass(frozen=True)
class ResolvedMedia:
    data: bytes = field(repr=False)
    digest: bytes
    token_ids: list[int]  # that stand for it
    tile_starts: list[int]  # among those
    frames: tuple[int, ...]

    def at(self, start: int) -> MediaItem:
        tile_starts = tuple(start + offset for offset in self.tile_starts)
        return MediaItem(self.digest, start, start + len(self.token_ids), tile_starts, self.frames)


class MediaResolver:
    def __init__(
        self, processor: Idefics3Processor | None, tokenizer: Tokenizer, settings: RouterSettings
    ) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._settings = settings

    def load_decoders(self) -> None:
        if self._processor:
            images.load_decoders()
            videos.load_decoders()

    def check_supported(self, link: MediaLink) -> None:
        with link.named_in_errors():
            if not self._processor:
                raise MediaError("this model reads only text")

    def load(
        self, links: Sequence[MediaLink], salt: str, max_len: int, downloads: Sequence[bytes] = ()
    ) -> list[ResolvedMedia]:
        """Decodes them, so call it in a worker. `downloads` has the files of the other URLs."""
        assert self._processor
        loaded, files = list[ResolvedMedia](), iter(downloads)
        size_bytes = tokens = 0
        for link in links:
            set_current_field(link.param)
            with link.named_in_errors():
                data = decode_data_url(link.url) if link.holds_data else next(files)
                check_size(size_bytes := size_bytes + len(data), self._settings.max_media_bytes)
                loaded.append(self._read(self._processor, link, data, salt))
                if (tokens := tokens + len(loaded[-1].token_ids)) >= max_len:
                    raise MediaError(
                        f"with it, pictures take {tokens:,} tokens; --max-model-len is {max_len:,}"
                    )
        return loaded

    def place(
        self, token_ids: Sequence[int], attachments: Sequence[ResolvedMedia]
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Puts each one's tokens in place of the placeholder that the chat template wrote."""
        if not (attachments and self._processor):
            return list(token_ids), ()
        placeholder = self._processor.placeholder_id
        places = [at for at, token_id in enumerate(token_ids) if token_id == placeholder]
        if len(places) != len(attachments):
            name = self._tokenizer.backend.id_to_token(placeholder)
            raise RequestError(
                f"the prompt has {len(places)} of the token {name} for {len(attachments)} "
                "images and videos; leave that out of the text",
                param="messages",
            )
        prompt, media, done = list[int](), list[MediaItem](), 0
        for place, attachment in zip(places, attachments, strict=True):
            prompt += token_ids[done:place]
            media.append(attachment.at(len(prompt)))
            prompt += attachment.token_ids
            done = place + 1
        return [*prompt, *token_ids[done:]], tuple(media)

    def _read(
        self, processor: Idefics3Processor, link: MediaLink, data: bytes, salt: str
    ) -> ResolvedMedia:
        max_pixels, frames = self._settings.max_pixels, tuple[int, ...]()
        if link.is_video:
            clip = videos.sample_frames(data, self._settings.max_video_frames, max_pixels)
            text, frames = processor.video_prompt(clip), clip.frames
        else:
            text = processor.image_prompt(*images.measure(data, max_pixels), link.in_detail)
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        places = [
            at for at, token_id in enumerate(token_ids) if token_id == processor.placeholder_id
        ]
        tile_starts = places[:: processor.tile_tokens]
        # With the salt, so that nodes' caches of pictures keep tenants apart as their blocks do.
        recipe = json.dumps([salt, len(tile_starts), frames]).encode()
        digest = sha256(sha256(data).digest() + recipe).digest()
        return ResolvedMedia(data, digest, token_ids, tile_starts, frames)

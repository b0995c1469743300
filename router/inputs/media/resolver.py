"""Turns a request's images and videos into placeholder tokens in its prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import ContextLengthError, ContextOverflow, MediaError, RequestError
from baton.core.request import MediaItem
from baton.core.settings import RouterSettings
from baton.multimodal import images, videos
from baton.multimodal.idefics3 import Idefics3Processor
from baton.sandbox.fork_server import set_current_field
from router.inputs.media.links import MediaLink, check_size, decode_data_url


@dataclass(frozen=True)
class ResolvedMedia:
    """One image or video: its file, its digest, and the tokens that stand for it."""

    data: bytes = field(repr=False)
    digest: bytes
    token_ids: list[int]
    tile_starts: list[int]  # offsets into `token_ids`
    frames: tuple[int, ...]  # the sampled frames of a video

    def item_at(self, start: int) -> MediaItem:
        tile_starts = tuple(start + offset for offset in self.tile_starts)
        return MediaItem(self.digest, start, start + len(self.token_ids), tile_starts, self.frames)


class MediaResolver:
    """Measures each image or video, works out its tokens, and inserts them into the prompt."""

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

    def resolve(
        self,
        links: Sequence[MediaLink],
        salt: str,
        max_model_len: int,
        downloads: Sequence[bytes] = (),
    ) -> list[ResolvedMedia]:
        """Decodes the files, so call it in a worker. `downloads` has those of the remote links."""
        self.check_supported(links[0])
        assert self._processor
        resolved, files = list[ResolvedMedia](), iter(downloads)
        size_bytes = tokens = 0
        for link in links:
            set_current_field(link.field)
            with link.named_in_errors():
                data = decode_data_url(link.url) if link.is_data_url else next(files)
                check_size(size_bytes := size_bytes + len(data), self._settings.max_media_bytes)
                resolved.append(self._read(self._processor, link, data, salt))
            if (tokens := tokens + len(resolved[-1].token_ids)) >= max_model_len:
                raise ContextLengthError(
                    f"{link.field}: with it, pictures take {tokens:,} tokens; "
                    f"--max-model-len is {max_model_len:,}",
                    ContextOverflow(tokens, max_model_len),
                    param=link.field,
                )
        return resolved

    def insert(
        self, token_ids: Sequence[int], media: Sequence[ResolvedMedia], field: str
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Replaces each placeholder that the chat template wrote with the media's tokens."""
        if not (media and self._processor):
            return list(token_ids), ()
        placeholder = self._processor.placeholder_id
        positions = [index for index, token_id in enumerate(token_ids) if token_id == placeholder]
        if len(positions) != len(media):
            name = self._tokenizer.backend.id_to_token(placeholder)
            raise RequestError(
                f"the prompt has {len(positions)} of the token {name} for {len(media)} "
                "images and videos; leave that out of the text",
                param=field,
            )
        prompt, items, done = list[int](), list[MediaItem](), 0
        for position, each in zip(positions, media, strict=True):
            prompt += token_ids[done:position]
            items.append(each.item_at(len(prompt)))
            prompt += each.token_ids
            done = position + 1
        return [*prompt, *token_ids[done:]], tuple(items)

    def _read(
        self, processor: Idefics3Processor, link: MediaLink, data: bytes, salt: str
    ) -> ResolvedMedia:
        max_pixels, frames = self._settings.max_pixels, tuple[int, ...]()
        if link.is_video:
            clip = videos.sample_frames(data, self._settings.max_video_frames, max_pixels)
            text, frames = processor.video_prompt(clip), clip.frames
        else:
            text = processor.image_prompt(*images.measure(data, max_pixels), link.high_detail)
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        positions = [
            index
            for index, token_id in enumerate(token_ids)
            if token_id == processor.placeholder_id
        ]
        tile_starts = positions[:: processor.tile_tokens]
        # The digest includes the salt, so that the nodes' media caches keep tenants apart.
        recipe = json.dumps([salt, len(tile_starts), frames]).encode()
        digest = sha256(sha256(data).digest() + recipe).digest()
        return ResolvedMedia(data, digest, token_ids, tile_starts, frames)

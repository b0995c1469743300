"""The inputs that each token has in a vision model, besides its id and its place in the cache."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.core.request import MediaItem, Tile
from baton.engine.encoder_cache import PAGE_TOKENS
from baton.engine.step import Step, StepShape
from baton.kernels.metadata import AttentionMetadata, TokenRope
from baton.models.base import VisionLanguageModel
from baton.worker.input_buffers import TokenInputs

_AXES = 3  # of M-RoPE: time, height and width


class Field(IntEnum):
    """The inputs that follow a token's three M-RoPE offsets. All are 0 for text."""

    TOKEN_TYPE = _AXES
    FEATURE_ROW = _AXES + 1  # in the encoder cache
    LOOKAHEAD = _AXES + 2


def cache_rows(pages: Sequence[int], num_tokens: int) -> NDArray[np.int64]:
    """Returns the rows of the encoder cache that hold a tile's features."""
    rows = np.array(pages, np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
    return rows.ravel()[:num_tokens]


def mrope_origins(media: Iterable[MediaItem]) -> Iterator[tuple[Tile, int, int]]:
    """Yields each tile, its first M-RoPE position, and the offset of the text that follows it.

    An offset is a token's M-RoPE position less its position in the sequence. Text goes on after
    the highest position of any axis. An item's tiles with no text between them share an origin.
    """
    offset = 0
    for item in media:
        end = origin = after = -1
        for tile in item.tiles:
            if tile.start != end:
                origin = tile.start + offset
            end = tile.end
            after = max(after, origin + max(tile.time + 1, tile.rows, tile.columns))
            offset = after - end
            yield tile, origin, offset


class _PromptMedia:
    """The M-RoPE offsets and the token types of one sequence."""

    def __init__(self, media: Sequence[MediaItem]) -> None:
        self._media, self._origins = media, list(mrope_origins(media))
        self.end = media[-1].end
        self.last_offset = self._origins[-1][2]  # of every token from `end` on

    def fill(self, fields: NDArray[np.int32], start: int) -> None:
        """Writes the offsets and the types of the tokens from `start` on, one in each column."""
        end = start + fields.shape[1]
        passed = bisect_right(self._origins, start, key=lambda each: each[0].end)
        fields[:_AXES] = self._origins[passed - 1][2] if passed else 0
        for tile, origin, offset in self._origins[passed:]:
            if tile.start >= end:
                break
            positions = np.arange(max(tile.start, start), min(tile.end, end))
            rows, columns = np.divmod(positions - tile.start, tile.columns)
            axes = np.stack([np.full_like(rows, tile.time), rows, columns])
            fields[:_AXES, positions - start] = origin + axes - positions
            fields[:_AXES, tile.end - start :] = offset
        for item in self._media:
            fields[Field.TOKEN_TYPE, max(item.start - start, 0) : max(item.end - start, 0)] = 1


class MediaInputs(TokenInputs):
    """Derives the inputs from each request's `media`, so they need no pixels.

    M-RoPE positions travel as offsets from the positions in the sequence. So they stay right when
    the device shifts a span past accepted drafts.
    """

    num_fields = _AXES + len(Field)

    def __init__(self, model: VisionLanguageModel, max_tokens: int) -> None:
        self._model = model
        self._rows: dict[int, _PromptMedia] = {}  # those that have media
        device = model.output_embeddings.device
        self._indices = torch.arange(max_tokens, dtype=torch.int32, device=device)

    def add_row(self, row: int, media: Sequence[MediaItem]) -> None:
        self._rows.pop(row, None)
        if media:
            self._rows[row] = _PromptMedia(media)

    def shape_of(self, step: Step, shape: StepShape) -> StepShape:
        """Gives a step that reads features a mixed graph's shape, the only kind that reads them."""
        if not step.encoder_inputs:
            return shape
        return shape._replace(
            max_short_spans=sum(span.size == 1 for span in step.spans),
            short_span_len=1,
            chunks=None,
            looks_ahead=self._model.processor.is_bidirectional,
        )

    def pack(self, step: Step, fields: NDArray[np.int32]) -> None:
        if not self._rows:
            return
        sizes = [span.size for span in step.spans]
        prompts = [self._rows.get(span.row) for span in step.spans]
        offsets = np.repeat([prompt.last_offset if prompt else 0 for prompt in prompts], sizes)
        fields[:_AXES, : len(offsets)] = offsets
        in_media = {}
        for span, prompt, end in zip(step.spans, prompts, accumulate(sizes), strict=True):
            if prompt and span.start < prompt.end:
                in_media[span.row] = span.start, (own := fields[:, end - span.size : end])
                prompt.fill(own, span.start)
        for tile in step.encoder_inputs:
            start, own = in_media[tile.row]
            # A span may begin or end inside a tile.
            positions = np.arange(max(tile.start, start), min(tile.end, start + own.shape[1]))
            rows = cache_rows(tile.pages, tile.end - tile.start)
            own[Field.FEATURE_ROW, positions - start] = rows[positions - tile.start]
            own[Field.LOOKAHEAD, positions - start] = tile.end - 1 - positions

    def describe(
        self, fields: Tensor, shape: StepShape, groups: list[AttentionMetadata]
    ) -> list[AttentionMetadata]:
        rope = token_types = None
        if mrope := self._model.mrope:
            cos_sin = mrope.cos_sin(fields[:_AXES] + groups[0].positions)
            rope = TokenRope(cos_sin, self._indices[: shape.tokens])
        if self._model.reads_token_types:
            token_types = fields[Field.TOKEN_TYPE]
        lookahead = fields[Field.LOOKAHEAD] if shape.looks_ahead else None
        return [
            replace(each, rope=rope, token_types=token_types, lookahead=lookahead)
            for each in groups
        ]

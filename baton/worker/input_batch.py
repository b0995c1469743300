"""Keeps each sequence's state on the host, and packs a step into one array of model inputs."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.core.kv import KVLayout
from baton.core.request import Request
from baton.core.speculation import MAX_DRAFT_STEP_TOKENS
from baton.engine.step import Span, Step, StepShape
from baton.kernels.metadata import PREFIX_PART_FIELDS, PREFIX_PARTS, PREFIX_TILE_TOKENS
from baton.worker.noise import choice_seed, noise_keys
from baton.worker.shared_prefixes import PrefixGroup, plan_prefixes

# A shift changes a token's position, sequence length and two noise keys, besides its slots.
_SHIFTED_INPUTS = 4
_ALIGNMENT = 4  # in int32. Triton would compile again for a pointer off 16 bytes


class InputLayout(NamedTuple):
    """Where each input lies in the int32 array that goes to the device in one copy.

    A step has one row of logits for each span, or for each token if it has drafts.
    `logits_indices`, `logits_rows` and the sampling parameters are by row of logits.
    """

    slot_mappings: tuple[slice, ...]  # one for each cache group of attention layers
    token_ids: slice  # a negative id stands for the token last sampled in row `~id`
    positions: slice
    rows: slice
    query_start_loc: slice
    logits_indices: slice  # the token that is sampled from, among the step's tokens
    seq_lens: slice
    temperature: slice
    top_p: slice
    top_k: slice
    noise_keys: slice
    last_token_counts: slice  # `counts`, for a batch of only the last token of each span
    counts: slice  # the number of short spans, and of all spans, without padding
    state_borders: slice  # [spans, 2], if the model has recurrent layers
    # The fields of `SharedPrefixMetadata`. They are empty unless the shape shares prefixes.
    num_prefix_parts: slice
    prefix_parts: slice
    prefix_tokens: slice
    prefix_spans: slice
    logits_rows: slice  # the sequence's row. It is `rows` itself unless the shape has drafts
    max_accepted: slice  # [spans], if the shape has drafts: how many of its drafts may be accepted
    # The rest is for the tokens of spans that shift, and is empty unless the shape has a shift.
    scratch: slice  # where the padding among those tokens writes
    shift_rows: slice  # [tokens]
    shift_targets: slice  # [tokens, shifted_inputs]: places in this array, up to `scratch`
    shift_values: slice  # [tokens, shifted_inputs, max_shift + 1]: their values after each shift
    shifted_inputs: int
    size: int


@lru_cache(256)
def input_layout(shape: StepShape, token_groups: int, has_states: bool) -> InputLayout:
    tokens, spans, shares = shape.tokens, shape.spans, shape.shares_prefixes
    short_tokens = min(tokens, shape.max_short_spans * shape.short_span_len)
    # A group has several spans, and only its last tile is not full.
    max_prefix_parts = PREFIX_PARTS + spans // 2 + short_tokens // PREFIX_TILE_TOKENS
    drafts = shape.max_drafts > 0
    shifted = min(spans, MAX_DRAFT_STEP_TOKENS) if shape.max_shift else 0
    shifted_inputs = _SHIFTED_INPUTS + token_groups
    sizes = {
        "token_ids": tokens,
        "positions": tokens,
        "rows": spans,
        "query_start_loc": spans + 1,
        "logits_indices": spans,
        "seq_lens": spans,
        "temperature": spans,
        "top_p": spans,
        "top_k": spans,
        "noise_keys": 2 * spans,
        "last_token_counts": 2,
        "counts": 2,
        "state_borders": has_states * 2 * spans,
        "num_prefix_parts": shares * 1,
        "prefix_parts": shares * max_prefix_parts * PREFIX_PART_FIELDS,
        "prefix_tokens": shares * short_tokens,
        "prefix_spans": shares * 3 * spans,
        "logits_rows": drafts * spans,
        "max_accepted": drafts * spans,
        "scratch": min(shifted, 1),
        "shift_rows": shifted,
        "shift_targets": shifted * shifted_inputs,
        "shift_values": shifted * shifted_inputs * (shape.max_shift + 1),
    }
    stride = aligned(tokens)
    slot_mappings = tuple(slice(i * stride, i * stride + tokens) for i in range(token_groups))
    sections, offset = {}, token_groups * stride
    for name, size in sizes.items():
        sections[name] = slice(offset, offset + size)
        offset += aligned(size)
    if not drafts:
        sections["logits_rows"] = sections["rows"]
    return InputLayout(slot_mappings, **sections, shifted_inputs=shifted_inputs, size=offset)


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class InputBatch:
    """Each sequence's block tables and sampling parameters, by row. One more row is padding."""

    def __init__(self, num_rows: int, max_len: int, kv_layout: KVLayout) -> None:
        self._block_size = kv_layout.block_size
        self._padding_row = num_rows
        self._token_groups = len(kv_layout.token_groups)
        self._has_states = bool(kv_layout.state_groups)
        lengths = [kv_layout.blocks_for(max_len), *(k.table_length for k in kv_layout.state_groups)]
        shape = len(kv_layout.groups), aligned(num_rows + 1), max(lengths)
        # Entries before a window are stale, but always name some block of the pool.
        self.block_tables = np.zeros(shape, np.int32)
        self._temperature = np.zeros(num_rows + 1, np.float32)
        self._top_p = np.ones(num_rows + 1, np.float32)
        self._top_k = np.zeros(num_rows + 1, np.int32)
        self._seed = np.zeros(num_rows + 1, np.uint64)

    def layout(self, shape: StepShape) -> InputLayout:
        return input_layout(shape, self._token_groups, self._has_states)

    def add_row(self, row: int, request: Request) -> None:
        params = request.params
        self._temperature[row] = params.temperature
        self._top_p[row] = params.top_p
        self._top_k[row] = params.top_k
        self._seed[row] = choice_seed(params.seed, request.choices[0])

    def update_block_tables(self, step: Step) -> NDArray[np.int32] | None:
        """Enters the step's new blocks. Returns their groups, rows, columns and numbers."""
        groups, rows, columns, blocks = list[int](), list[int](), list[int](), list[int]()
        for span in step.spans:
            for group, first, new in span.new_blocks:
                groups += [group] * len(new)
                rows += [span.row] * len(new)
                columns += range(first, first + len(new))
                blocks += new
        if not blocks:
            return None
        changes = np.array([groups, rows, columns, blocks], np.int32)
        self.block_tables[changes[0], changes[1], changes[2]] = changes[3]
        return changes

    def pack(
        self, step: Step, shape: StepShape, groups: Sequence[PrefixGroup] = ()
    ) -> NDArray[np.int32]:
        """Returns the step's inputs, padded to `shape` with tokens and spans that touch no KV."""
        spans, padding = step.spans, shape.spans - len(step.spans)
        rows = np.array([span.row for span in spans] + [self._padding_row] * padding)
        sizes = np.array([span.size for span in spans] + [0] * padding)
        seq_lens = np.array([span.start + span.size for span in spans] + [0] * padding, np.int32)
        ends = sizes.cumsum()
        tokens = int(ends[-1])
        positions = np.arange(tokens) + (seq_lens - ends).repeat(sizes)
        token_rows = rows.repeat(sizes)

        layout = self.layout(shape)
        packed = np.zeros(layout.size, np.int32)
        ids: Iterable[Iterable[int]] = (span.token_ids or (~span.row,) for span in spans)
        # `lengths` are those of the sequences that the rows of logits continue.
        logits_indices, logits_rows, lengths = np.maximum(ends - 1, 0), rows, seq_lens
        if shape.max_drafts:
            ids = (chain(known, span.drafts) for known, span in zip(ids, spans, strict=True))
            logits_indices = np.arange(shape.tokens)
            logits_rows, lengths = np.full_like(rows, self._padding_row), np.zeros_like(seq_lens)
            logits_rows[:tokens], lengths[:tokens] = token_rows, positions + 1
            packed[layout.logits_rows] = logits_rows
            packed[layout.max_accepted] = np.maximum(sizes - 1, 0)
        packed[layout.token_ids][:tokens] = np.fromiter(chain.from_iterable(ids), np.int32, tokens)
        packed[layout.positions][:tokens] = positions
        slots = packed[: layout.token_ids.start].reshape(self._token_groups, -1)
        slots[:, :tokens], slots[:, tokens:] = self._slots(token_rows, positions), -1
        packed[layout.rows] = rows
        packed[layout.query_start_loc][1:] = ends
        packed[layout.logits_indices] = logits_indices
        packed[layout.seq_lens] = seq_lens
        packed[layout.temperature] = self._temperature[logits_rows].view(np.int32)
        packed[layout.top_p] = self._top_p[logits_rows].view(np.int32)
        packed[layout.top_k] = self._top_k[logits_rows]
        packed[layout.noise_keys] = noise_keys(self._seed[logits_rows], lengths).ravel()
        packed[layout.last_token_counts] = len(spans)
        short_spans = np.count_nonzero(sizes[: len(spans)] <= shape.short_span_len)
        packed[layout.counts] = short_spans, len(spans)
        if self._has_states:
            borders = chain.from_iterable((span.state_from, span.state_to) for span in spans)
            _fill_start(packed[layout.state_borders], borders)
        if groups and shape.shares_prefixes:
            plan = plan_prefixes(spans, groups)
            packed[layout.num_prefix_parts] = len(plan.parts)
            _fill_start(packed[layout.prefix_parts], chain.from_iterable(plan.parts))
            _fill_start(packed[layout.prefix_tokens], plan.tokens)
            _fill_start(packed[layout.prefix_spans], chain.from_iterable(plan.spans))
        if shape.max_shift:
            self._pack_shifts(packed, shape, spans)
        return packed

    def _pack_shifts(
        self, packed: NDArray[np.int32], shape: StepShape, spans: Sequence[Span]
    ) -> None:
        """Adds what the inputs are after each possible shift, so the device has only to choose.

        Only spans that are sampled from at every token come before one that shifts. So a token's
        index is also that of its row of logits.
        """
        layout = self.layout(shape)
        packed[layout.shift_targets] = layout.scratch.start
        if not any(span.max_shift for span in spans):
            return
        span_indices = np.arange(len(spans)).repeat([span.size for span in spans])
        max_shifts = np.array([span.max_shift for span in spans])[span_indices]
        tokens = np.flatnonzero(max_shifts)
        span_indices = span_indices[tokens]
        rows = packed[layout.rows][span_indices]
        shifts = np.minimum(np.arange(shape.max_shift + 1), max_shifts[tokens, None])
        positions = packed[layout.positions][tokens, None] + shifts  # [tokens, shifts]
        seq_lens = packed[layout.seq_lens][span_indices, None] + shifts
        keys = noise_keys(self._seed[rows].repeat(shifts.shape[1]), positions.ravel() + 1)
        keys = keys.reshape(*shifts.shape, 2)
        slots = zip(layout.slot_mappings, self._slots(rows[:, None], positions), strict=True)
        targets, values = zip(
            (layout.positions.start + tokens, positions),
            *((section.start + tokens, each) for section, each in slots),
            (layout.seq_lens.start + span_indices, seq_lens),
            (layout.noise_keys.start + 2 * tokens, keys[:, :, 0]),
            (layout.noise_keys.start + 2 * tokens + 1, keys[:, :, 1]),
            strict=True,
        )
        for section, array in (
            (layout.shift_rows, rows),
            (layout.shift_targets, np.stack(targets, 1)),
            (layout.shift_values, np.stack(values, 1)),
        ):
            packed[section][: array.size] = array.ravel()

    def _slots(
        self, rows: NDArray[np.integer], positions: NDArray[np.integer]
    ) -> NDArray[np.integer]:
        """Returns the slots of these positions in each token group: [groups, *positions.shape]."""
        columns, offsets = np.divmod(positions, self._block_size)
        slots: NDArray[np.integer] = (
            self.block_tables[: self._token_groups, rows, columns] * self._block_size + offsets
        )
        return slots


def _fill_start(section: NDArray[np.int32], values: Iterable[int]) -> None:
    array = np.fromiter(values, np.int32)
    section[: len(array)] = array

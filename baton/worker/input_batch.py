"""What a runner remembers about each sequence, and how a step becomes one array of inputs."""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.engine.step import SHORT_SPAN, Step, StepShape

Ints = NDArray[np.int32]


class InputLayout(NamedTuple):
    """Where each input is in the int32 array that goes to the device in one copy."""

    token_ids: slice  # negative: the token last sampled for row `~id`
    positions: slice
    slots: slice
    rows: slice
    starts: slice
    last_tokens: slice  # of each span, among the tokens
    lengths: slice
    temperature: slice
    top_p: slice
    top_k: slice
    keys: slice
    end_counts: slice  # the counts of a batch of those last tokens
    counts: slice

    @staticmethod
    @lru_cache(256)
    def of(tokens: int, spans: int) -> "InputLayout":
        sections, begin = [], 0
        for size in (*[tokens] * 3, spans, spans + 1, *[spans] * 5, 2 * spans, 2, 2):
            sections.append(slice(begin, begin + size))
            begin += size + -size % 4  # Triton would compile again for a pointer off 16 bytes
        return InputLayout(*sections)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def choice_seed(seed: int, choice: int) -> int:
    """Far apart, so that the choices of one seed are not the first choices of the next ones."""
    return (seed + choice * 0xD1B54A32D192ED03) % (1 << 64)


def noise_keys(seeds: NDArray[np.uint64], positions: Ints) -> Ints:
    """[rows, 2]. Nothing else goes into sampling noise, so any node draws the same token."""
    keys = _mix(_mix(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return keys.view(np.int32).reshape(-1, 2)


class Rows:
    """One row for each sequence, on the host, and a last one for padding."""

    def __init__(self, count: int, max_blocks: int, block_size: int) -> None:
        self._block_size = block_size
        self._padding_row = count
        self.block_tables = np.zeros((count + 1, max_blocks), np.int32)
        self._temperature = np.zeros(count + 1, np.float32)
        self._top_p = np.ones(count + 1, np.float32)
        self._top_k = np.zeros(count + 1, np.int32)
        self._seed = np.zeros(count + 1, np.uint64)

    def apply(self, step: Step) -> Ints | None:
        """Takes in a step's news. Returns the rows, columns and blocks that it set: [3, n]."""
        for row, request in step.new_sequences:
            params = request.params
            self._temperature[row] = params.temperature
            self._top_p[row] = params.top_p
            self._top_k[row] = params.top_k
            self._seed[row] = choice_seed(params.seed, request.choices[0])
        rows, columns, blocks = list[int](), list[int](), list[int]()
        for span in step.spans:
            if count := len(span.new_blocks):
                rows += [span.row] * count
                columns += range(span.first_new_block, span.first_new_block + count)
                blocks += span.new_blocks
        if not blocks:
            return None
        table = np.array([rows, columns, blocks], np.int32)
        self.block_tables[table[0], table[1]] = table[2]
        return table

    def pack(self, step: Step, shape: StepShape) -> Ints:
        """The step's inputs, padded to the shape with tokens and spans that touch no KV."""
        spans, padding = step.spans, shape.spans - len(step.spans)
        rows = np.array([span.row for span in spans] + [self._padding_row] * padding)
        sizes = np.array([span.size for span in spans] + [0] * padding)
        lengths = np.array([span.start + span.size for span in spans] + [0] * padding, np.int32)
        ends = sizes.cumsum()
        tokens = int(ends[-1])
        positions = np.arange(tokens) + (lengths - ends).repeat(sizes)
        columns, offsets = np.divmod(positions, self._block_size)
        slots = self.block_tables[rows.repeat(sizes), columns] * self._block_size + offsets

        at = InputLayout.of(shape.tokens, shape.spans)
        packed = np.zeros(at.counts.stop, np.int32)
        token_ids = chain.from_iterable(span.token_ids or (~span.row,) for span in spans)
        packed[at.token_ids][:tokens] = np.fromiter(token_ids, np.int32, tokens)
        packed[at.positions][:tokens] = positions
        packed[at.slots] = -1
        packed[at.slots][:tokens] = slots
        packed[at.rows] = rows
        packed[at.starts][1:] = ends
        packed[at.last_tokens] = np.maximum(ends - 1, 0)
        packed[at.lengths] = lengths
        packed[at.temperature] = self._temperature[rows].view(np.int32)
        packed[at.top_p] = self._top_p[rows].view(np.int32)
        packed[at.top_k] = self._top_k[rows]
        packed[at.keys] = noise_keys(self._seed[rows], lengths).ravel()
        packed[at.end_counts] = len(spans)
        packed[at.counts] = np.count_nonzero(sizes[: len(spans)] <= SHORT_SPAN), len(spans)
        return packed

"""A pool of recurrent states that starts full of NaN, and random weights and inputs for a scan."""

from itertools import accumulate
from typing import NamedTuple

import torch

from baton.kernels.metadata import AttentionMetadata, StateMetadata
from baton.kernels.scan_types import GatedNorm, ScanInputs, ScanShape, ScanWeights

# Each with the rows of a head that a block of 16 tokens holds.
REAL_SCANS = {
    "Qwen3.5-9B": (ScanShape(32, 16, 128, 128, 4, heads_per_key=2), 32),
    "Kimi-Linear": (ScanShape(32, 32, 128, 128, 4, heads_per_key=1, decay_dim=128), 9),
    "Nemotron-H-8B": (ScanShape(128, 8, 128, 64, 4, heads_per_key=16, is_delta=False), 8),
}


class StateSpan(NamedTuple):
    row: int
    start: int
    end: int
    state_from: int
    state_to: int


class StatePool:
    """One layer's blocks. Each row has two states and a log, in scattered blocks with gaps."""

    def __init__(self, spec, rows, device="cpu", block_size=16, rows_per_block=5):
        self.log_tokens = block_size + 16
        log_rows = -(-self.log_tokens * spec.log_token_bytes // spec.row_bytes)
        self.state_blocks, self.log_blocks = (
            -(-n // rows_per_block) for n in (spec.rows, log_rows)
        )
        columns = 2 * self.state_blocks + self.log_blocks
        self.tables = torch.randperm(rows * columns).view(rows, -1).to(device, torch.int32)
        shape = rows * columns, spec.heads + 1, rows_per_block, spec.row_bytes
        self.cache = torch.full(shape, 255, dtype=torch.uint8, device=device)[:, :-1]

    def read_target(self, row):
        """Makes the row's target its source too, so that later steps write in place."""
        n = self.state_blocks
        self.tables[row, :n] = self.tables[row, n : 2 * n]

    def batch(self, spans, short_span_len=16, padding=0):
        """The short spans must come first. With `padding`, it is a graph's batch."""
        sizes = [span.end - span.start for span in spans]
        short, zeros = sum(size <= short_span_len for size in sizes), [0] * padding

        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.tables.device)

        borders = ints([each for span in spans for each in span[3:]] + 2 * zeros)
        chunks = tuple((span.end - span.start, span.end) for span in spans[short:])
        return AttentionMetadata(
            positions=None,
            slot_mapping=None,
            block_tables=self.tables,
            rows=ints([span.row for span in spans] + zeros),
            query_start_loc=ints([0, *accumulate(sizes + zeros)]),
            seq_lens=ints([span.end for span in spans] + zeros),
            counts=ints([short, len(spans)]),
            max_short_spans=len(spans) + padding if padding else short,
            short_span_len=short_span_len,
            chunks=None if padding else chunks,
            states=StateMetadata(borders, self.state_blocks, self.log_blocks, self.log_tokens),
        )


def input_sizes(shape):
    keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim
    return [keys, keys, values, shape.heads * shape.decay_dim, shape.heads, values]


def split_inputs(shape, projected):
    inputs = ScanInputs(*projected.split(input_sizes(shape), 1))
    return inputs if shape.is_delta else inputs._replace(beta=None)


def random_weights(shape, device, dtype):
    """Returns a scan's weights and its norm. Heads range from slow decays to very fast ones."""
    channels, heads = sum(input_sizes(shape)[:3]), shape.heads

    def random(*size, dtype=dtype):
        return torch.randn(size, dtype=torch.float32).to(device, dtype)

    weights = ScanWeights(
        conv=random(shape.conv_width, channels) / 2,
        conv_bias=None if shape.is_delta else random(channels),
        a_log=torch.linspace(-5, 1.5, heads, dtype=torch.float32, device=device),
        dt_bias=random(heads * shape.decay_dim, dtype=torch.float32),
        skip=None if shape.is_delta else random(heads, dtype=torch.float32),
    )
    if shape.is_delta:
        norm = GatedNorm(random(shape.value_dim), 1e-6, shape.value_dim)
        return weights, norm._replace(uses_sigmoid=shape.decay_dim > 1)
    size = shape.heads_per_key * shape.value_dim
    return weights, GatedNorm(random(heads * shape.value_dim), 1e-6, size, gates_first=True)

"""Attention with the runner's plan for shared prefixes, against the reference, which has none."""

import pytest
import torch

from baton.core.kv import CacheSpec, KVLayout
from baton.core.node import Limits
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.engine.step import SHORT_SPAN, Span, Step, StepShape
from baton.kernels.attention.selector import get_backend
from baton.kernels.metadata import AttentionOptions
from baton.kv_cache.block_table import NewBlocks
from baton.worker.input_buffers import InputBuffers
from baton.worker.shared_prefixes import MIN_SAVED_BYTES, PrefixGroupFinder


@pytest.fixture(autouse=True)
def only_triton(backend):
    if not backend.attention.uses_shared_prefixes:
        pytest.skip("this back end ignores the plan")


def compare(
    backend,
    families,
    heads,
    kv_heads,
    dim,
    block=16,
    is_fp8=False,
    padding=0,
    drafts=0,
    has_sinks=False,
    **options,
):
    """A family is the length of a prefix, and the (own tokens, span size) of each sequence on it.

    Returns the lengths of the prefixes that were shared.
    """
    spans, num_blocks = [], 1
    for prefix_len, members in families:
        prefix = list(range(num_blocks, num_blocks := num_blocks + prefix_len // block))
        for own_tokens, size in members:
            length = len(prefix) * block + own_tokens
            own = range(num_blocks, num_blocks := num_blocks - (-own_tokens // block))
            blocks = (NewBlocks(0, 0, [*prefix, *own]),)
            spans.append(Span(len(spans), length - size, size, [0] * size, blocks, True))
    spans = [spans[index] for index in torch.randperm(len(spans)).tolist()]
    step = Step((), tuple(sorted(spans, key=lambda span: span.size > SHORT_SPAN)))

    limits, device = Limits(16_384, len(spans) + padding, 4096, 1), torch.device(backend.device)
    layout = KVLayout.of([CacheSpec(kv_heads, dim)], block, "float32", 4)
    buffers = InputBuffers(limits, layout, TensorParallelGroup(), device)
    buffers.update_block_tables(step)
    groups = PrefixGroupFinder(buffers.batch.block_tables[0], block, MIN_SAVED_BYTES).find(
        step.spans, SHORT_SPAN
    )
    shape = step.shape()
    tokens = shape.tokens
    if padding:
        rows = len(spans) + padding
        shape = StepShape(tokens + padding, rows, rows, SHORT_SPAN, None)
    if drafts:
        shape = StepShape.with_drafts(tokens + padding, drafts)
    [batch] = buffers.group_metadata(
        buffers.load(step, shape._replace(shares_prefixes=True), groups)
    )

    options = AttentionOptions(dim**-0.5, dim)._replace(**options)
    kv = [torch.randn(num_blocks, kv_heads, block, each) for each in (dim, options.value_dim)]
    kv[0][0] = kv[1][0] = torch.nan
    sinks = 5 + backend.random(heads) if has_sinks else None
    queries = 2 * backend.random(shape.tokens, heads + 2 * kv_heads, dim)
    queries, work = queries[:, :heads], (backend.cache(*kv, is_fp8), batch, options, sinks)
    expected = get_backend("torch").attend(queries.double(), *work)
    backend.assert_close(backend.attention.attend(queries, *work)[:tokens], expected[:tokens])
    return sorted(group.length for group in groups)


def test_two_groups_and_a_loner(backend):
    families = (400, [(1, 1), (20, 1), (150, 1)]), (256, [(3, 1)] * 4), (0, [(40, 1)])
    assert compare(backend, families, heads=3, kv_heads=1, dim=16) == [256, 384]


@pytest.mark.parametrize("is_fp8", [False, True], ids=["plain", "fp8"])
def test_a_span_may_straddle_two_tiles_in_a_padded_batch_with_a_chunk(backend, is_fp8):
    family = 260, [(16, 16), (9, 7), (30, 5), (5, 5), (2, 1), (20, 20)]
    assert compare(backend, [family], 2, 1, 24, block=5, is_fp8=is_fp8, padding=3) == [256]


@pytest.mark.parametrize("drafts", [1, 3, 7])
def test_the_tile_of_a_step_with_drafts_takes_its_longest_span(backend, drafts):
    size = 1 + drafts
    families = (256, [(9, size), (size, size), (5, 1)]), (0, [(70, size)])
    sizes = (2, 1, 16) if backend.device == "cpu" else (32, 8, 128)
    assert compare(backend, families, *sizes, padding=2, drafts=drafts) == [256]


def test_a_graph_that_can_share_prefixes_takes_a_batch_with_none(backend):
    assert compare(backend, [(0, [(300, 1), (9, 2)])], 2, 2, 16, padding=2) == []


@pytest.mark.parametrize("window", [None, 100])
def test_every_option_holds_with_a_shared_prefix(backend, window):
    options = {"scale": 0.5, "softcap": 4.0, "value_dim": 24, "has_sinks": True, "window": window}
    assert compare(backend, [(256, [(1, 1), (300, 1), (9, 2)])], 2, 1, 16, **options) == [256]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "is_fp8", "padding"),
    [(32, 8, False, 0), (32, 8, True, 0), (14, 2, False, 9)],
)
def test_agents_of_a_real_size(backend, heads, kv_heads, is_fp8, padding):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    families = (8192, [(1 + 13 * n, 1) for n in range(50)]), (1000, [(700, 1)] * 5)
    lengths = compare(backend, families, heads, kv_heads, 128, is_fp8=is_fp8, padding=padding)
    assert lengths == [896, 8192]

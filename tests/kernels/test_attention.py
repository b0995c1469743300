from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from baton.kernels.attention.selector import get_backend
from baton.kernels.metadata import AttentionMetadata, AttentionOptions
from tests.support import fp8_kv
from tests.support.attention_layers import REAL_LAYERS


@pytest.fixture(params=["plain", "fp8"])
def check(request, backend):
    if request.param == "fp8" and backend.is_interpreted:
        pytest.skip("the interpreter is slow at it, so it has one test of its own")
    return partial(compare, backend, request.param == "fp8")


def dense_attention(queries, keys, values, options, sinks, images=()):
    """Attends from a sequence's last tokens. A sink is a further key, whose value is zero."""
    q, k, v = (x.double().transpose(0, 1) for x in (queries, keys, values))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    is_visible = torch.ones(len(keys), len(keys), dtype=torch.bool).tril()
    for start, end in images:
        is_visible[start:end, start:end] = True
    is_visible = is_visible.triu(1 - (options.window or len(keys)))[-len(queries) :]
    scores = q @ k.mT * options.scale
    capped = (scores / options.softcap).tanh() * options.softcap if options.softcap else scores
    bias = torch.where(is_visible, capped - scores, -torch.inf)
    if sinks is not None:
        k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.cat([bias, sinks.cpu().double()[:, None, None].expand(-1, len(queries), 1)], 2)
    return sdpa(q, k, v, bias, scale=options.scale).transpose(0, 1)


def compare(
    backend,
    is_fp8,
    spans,
    heads=6,
    kv_heads=2,
    dim=64,
    block=16,
    padding=0,
    has_sinks=False,
    gap=0,
    images=(),
    **options,
):
    """Compares a back end with the reference, and the reference with dense attention.

    `spans` holds (tokens, seq_len). Every slot that no sequence owns is NaN, as is every block
    before a window. With `padding`, the batch is as a CUDA graph has it: too large, and unknown to
    the host. The cache has `gap` unused elements between its blocks. In every sequence, the tokens
    of each (start, end) in `images` attend to each other.
    """
    options = AttentionOptions(dim**-0.5, dim)._replace(**options)
    sinks = 2 + 2 * backend.random(heads) if has_sinks else None
    widths, dims = [-(-length // block) for _, length in spans], (dim, options.value_dim)
    free = torch.randperm(sum(widths) + 3).tolist()
    stored = [torch.full((len(free), kv_heads, block, each), torch.nan) for each in dims]
    tables = torch.zeros(len(spans) + 1, max(widths), dtype=torch.int32)
    rows = list(range(len(spans), 0, -1))
    pieces, dense = [], []
    for row, width, (size, length) in zip(rows, widths, spans, strict=True):
        tables[row, :width] = torch.tensor([free.pop() for _ in range(width)])
        kv = [torch.randn(length, kv_heads, each).to(backend.dtype).float() for each in dims]
        if is_fp8:  # each has its own scale
            kv = [x * 2 ** torch.empty(length, kv_heads, 1).uniform_(-3, 0) for x in kv]
        first_key = max(length - size + 1 - (options.window or length), 0)
        at = torch.arange(first_key // block * block, length)
        for blocks, x in zip(stored, kv, strict=True):
            blocks[tables[row, at // block], :, at % block] = x[at]
        pieces.append((2 * torch.randn(size, heads, dim)).to(backend.dtype))
        if backend.name == "torch":
            kv = map(fp8_kv.rounded, kv) if is_fp8 else kv
            dense.append(dense_attention(pieces[-1], *kv, options, sinks, images))

    short = [size for size, _ in spans if size <= (1 if padding else 16)]
    padded = spans + [(0, 0)] * padding
    last_seen = {at: end - 1 for start, end in images for at in range(start, end)}
    positions = [at for size, length in spans for at in range(length - size, length)]
    lookahead = [last_seen.get(at, at) - at for at in positions] + [0] * padding
    batch = AttentionMetadata(
        positions=None,
        slot_mapping=None,
        block_tables=tables.to(backend.device),
        rows=backend.ints(rows + [0] * padding),
        query_start_loc=backend.ints([0, *accumulate(size for size, _ in padded)]),
        seq_lens=backend.ints([length for _, length in padded]),
        counts=backend.ints([len(short), len(spans)]),
        max_short_spans=len(padded) if padding else len(short),
        short_span_len=16 if max(short, default=1) > 1 else 1,
        chunks=None if padding else tuple(spans[len(short) :]),
        lookahead=backend.ints(lookahead) if images else None,
    )
    qkv = pad(torch.cat(pieces), (0, 0, 0, 2 * kv_heads, 0, padding)).to(backend.device)
    queries, cache = qkv[:, :heads], backend.cache(*stored, is_fp8, gap)
    reference = partial(get_backend("torch").attend, queries.double())
    expected = torch.cat(dense) if dense else reference(cache, batch, options, sinks)
    actual = backend.attention.attend(queries, cache, batch, options, sinks)
    tokens = len(qkv) - padding
    backend.assert_close(actual[:tokens], expected[:tokens])


def test_single_tokens_see_their_whole_sequence(check):
    check([(1, 1), (1, 16), (1, 17), (1, 300)])


def test_more_spans_than_programs(backend, check):
    spans = 15 if backend.is_interpreted else 133
    check([(1, 1 + 7 * n % 40) for n in range(spans)], heads=2, kv_heads=2, dim=16)


def test_a_long_sequence_among_short_ones_is_split_where_they_are_not(check):
    lengths = [3, 64, 65, 1, 2500, 128, 7, 700, 129, 30]
    check([(1, length) for length in lengths], heads=6, kv_heads=1, dim=128)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize("spans", [1, 16, 200])
def test_decodes_of_very_different_lengths(backend, check, spans, padding):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    lengths = torch.empty(spans).log_normal_(5, 1.2).clamp(1, 9000).int().tolist()
    check(
        [(1, 9000)] + [(1, n) for n in lengths[1:]], heads=32, kv_heads=8, dim=128, padding=padding
    )


def test_a_short_span_may_straddle_the_parts_that_its_sequence_is_split_into(check):
    check([(16, 140), (1, 9), (5, 257), (3, 3)], heads=12, kv_heads=2, dim=16)


def test_chunks_follow_earlier_ones_beside_single_tokens(check):
    check([(1, 40), (2, 2), (130, 130), (65, 200), (64, 64), (17, 131)], heads=2, kv_heads=1)


@pytest.mark.parametrize(
    "spans",
    [[(1, 70)], [(70, 75)], [(1, 3), (1, 200), *((size, 2 * size) for size in range(2, 24, 2))]],
    ids=["single", "chunk", "both"],
)
def test_padding_changes_nothing(check, spans):
    check(spans, heads=2, kv_heads=1, dim=16, padding=5)


@pytest.mark.parametrize("padding", [0, 5])
def test_the_keys_of_small_chunks_far_into_their_prompts_are_split(check, padding):
    check([(1, 9), (70, 800), (17, 17), (20, 530)], heads=4, kv_heads=2, dim=16, padding=padding)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize("size", [17, 300, 1000])
def test_chunks_of_a_real_size(backend, check, size, padding):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    check([(1, 700), (size, 8000), (33, 33)], heads=32, kv_heads=8, dim=128, padding=padding)


@pytest.mark.parametrize(("heads", "dim", "block"), [(7, 24, 5), (1, 128, 1), (20, 8, 32)])
def test_odd_shapes(check, heads, dim, block):
    check([(1, 23), (4, 30), (19, 37)], heads, 1, dim, block)


def test_fp8_in_a_split_sequence_a_short_span_and_a_chunk(backend):
    compare(backend, True, [(1, 150), (5, 130), (20, 90)], heads=2, kv_heads=1, dim=24, block=5)


def test_long_prompts_among_short_ones(backend, check):
    if backend.device == "cpu":
        pytest.skip("too large for the CPU")
    spans = [
        (1, 9000),
        (16, 8192),
        (40, 40),
        (2500, 2500),
        (30, 90),
        (4096, 4096),
        (2100, 2600),
        (2049, 2049),
    ]
    check(spans, heads=8, kv_heads=2, dim=128)
    check(spans[2:6], heads=7, kv_heads=1, dim=64, block=32, padding=3)
    check([(40, 5000), (300, 1700)], heads=4, kv_heads=4, dim=64)  # both are split


@pytest.mark.parametrize(("window", "block", "padding"), [(1, 16, 0), (7, 5, 0), (150, 16, 3)])
def test_a_window_reads_only_its_own_blocks(check, window, block, padding):
    spans = [(1, 5), (1, window), (1, window + 1), (1, 700), (9, 333), (70, 70), (50, 461)]
    check(spans, heads=2, kv_heads=1, dim=16, block=block, padding=padding, window=window)


@pytest.mark.parametrize("window", [None, 600])
def test_a_sink_counts_once_whether_or_not_the_keys_are_split(check, window):
    spans = [(1, 1), (1, 700), (20, 900), (17, 17)]
    check(spans, heads=4, kv_heads=2, dim=16, has_sinks=True, window=window)


@pytest.mark.parametrize("window", [None, 30])
def test_the_tokens_of_an_image_attend_to_each_other(check, window):
    """One chunk has no image, one begins inside an image, and the last one's keys are split."""
    images, spans = [(3, 8), (10, 90), (1010, 1060)], [(1, 95), (2, 2), (93, 93), (3, 90)]
    spans.append((60, 1062))
    check(spans, heads=2, kv_heads=1, dim=16, padding=1, images=images, window=window)


def test_a_small_window_takes_more_spans_than_programs(check):
    spans = [(1 + n % 3, 3 + 19 * n) for n in range(15)]
    check(spans, heads=1, kv_heads=1, dim=16, has_sinks=True, window=128)


def test_scores_have_their_own_scale_and_are_capped_before_the_mask(check):
    check([(1, 70), (4, 30), (30, 100)], heads=2, kv_heads=1, dim=16, scale=0.6, softcap=3.0)


@pytest.mark.parametrize(("dim", "value_dim"), [(48, 32), (8, 40), (512, 512)])
def test_head_sizes(check, dim, value_dim):
    check([(1, 70), (2, 9), (18, 37)], heads=2, kv_heads=2, dim=dim, value_dim=value_dim, gap=16)


def test_fp8_with_every_option(backend):
    options = {"window": 70, "softcap": 3.0, "scale": 0.4, "value_dim": 40, "has_sinks": True}
    compare(backend, True, [(1, 150), (20, 190)], 2, 1, dim=24, block=5, gap=16, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "is_fp8"),
    [*((name, False) for name in REAL_LAYERS), ("gemma-3 local", True), ("gpt-oss local", True)],
)
def test_the_layers_of_real_models(backend, layer, is_fp8):
    if (backend.device, backend.dtype) != ("cuda", torch.bfloat16):
        pytest.skip("too large for the CPU, and slow to compile for each dtype")
    heads, kv_heads, dim, options = REAL_LAYERS[layer]
    spans = [(1, 1), (1, 130), (1, 5000), (40, 5003), (33, 33), (1300, 1300), (300, 2077)]
    compare(backend, is_fp8, spans, heads, kv_heads, dim, padding=5, **options)
    # A small chunk alone is split.
    compare(backend, is_fp8, [*spans[:3], (20, 5003)], heads, kv_heads, dim, **options)

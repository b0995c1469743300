from functools import partial
from itertools import accumulate

import pytest
import torch

from baton.kernels.attention.selector import get_backend
from baton.kernels.metadata import AttentionMetadata


@pytest.fixture
def check(backend):
    if backend.is_interpreted:  # the interpreter is slow for each program
        return partial(compare, backend, programs=16)
    return partial(compare, backend)


def compare(backend, spans, heads, rank=40, rotary=8, block=16, padding=0, **overrides):
    """Compares Triton with the reference, and the reference with dense attention.

    `spans` holds (tokens, seq_len). Every slot that no sequence owns is NaN.
    """
    widths = [-(-length // block) for _, length in spans]
    free, scale = torch.randperm(sum(widths) + 3).tolist(), 2 / rank**0.5
    cache = backend.random(len(free), 1, 1, block, rank + rotary).fill_(torch.nan)
    tables = torch.zeros(len(spans) + 1, max(widths), dtype=torch.int32, device=backend.device)
    rows, pieces, dense = list(range(len(spans), 0, -1)), [], []
    for row, width, (size, length) in zip(rows, widths, spans, strict=True):
        tables[row, :width] = backend.ints([free.pop() for _ in range(width)])
        at, keys = (
            torch.arange(length, device=backend.device),
            backend.random(length, rank + rotary),
        )
        cache[tables[row, at // block], 0, 0, at % block] = keys
        pieces.append(backend.random(size, heads, rank + rotary))
        if backend.name != "triton":
            scores = pieces[-1].double() @ keys.double().T * scale
            probs = scores.masked_fill_(at > at[-size:, None, None], -torch.inf).softmax(2)
            dense.append(probs @ keys[:, :rank].double())

    padded = spans + [(0, 0)] * padding
    batch = AttentionMetadata(
        positions=None,
        slot_mapping=None,
        block_tables=tables,
        rows=backend.ints(rows + [0] * padding),
        query_start_loc=backend.ints([0, *accumulate(size for size, _ in padded)]),
        seq_lens=backend.ints([length for _, length in padded]),
        counts=backend.ints([sum(size <= 16 for size, _ in spans), len(spans)]),
        max_short_spans=len(padded),
        short_span_len=16,
        chunks=None,
    )
    queries = torch.cat([*pieces, backend.random(padding, heads, rank + rotary)])
    q_latent, q_rope = queries.split([rank, rotary], 2)
    q_latent = q_latent.transpose(0, 1).contiguous().transpose(0, 1)  # strided as in the model
    attend = (
        backend.kernel("mla", "mla_attention") if overrides else backend.attention.attend_latent
    )
    out, tokens = attend(q_latent, q_rope, cache, batch, scale, **overrides), len(queries) - padding
    if dense:
        expected = torch.cat(dense)
    else:
        reference = get_backend("torch").attend_latent
        expected = reference(q_latent.double(), q_rope.double(), cache, batch, scale)
    backend.assert_close(out[:tokens], expected[:tokens])


def test_single_tokens_see_their_whole_sequence_however_it_is_split(check):
    check([(1, 1), (1, 17), (1, 150)], heads=3, padding=1)


def test_each_token_of_a_span_sees_up_to_itself(check):
    check([(1, 40), (2, 2), (5, 35), (1, 3)], heads=20, block=5, padding=1)


@pytest.mark.parametrize("block", [4, 64])
def test_many_parts_merge_though_some_are_empty(backend, block):
    if not backend.is_interpreted:
        pytest.skip("only the kernel's own module takes a tile config")
    compare(backend, [(1, 170), (1, 20)], heads=2, block=block, programs=24)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "block"), [(16, 16), (128, 16), (72, 5)])
@pytest.mark.parametrize(
    "spans",
    [[(1, 9000)], [(1, 1), (1, 65)], [(1, 1000 + n) for n in range(32)], [(1, 64), (600, 900)]],
    ids=["long", "short", "batch", "chunk"],
)
def test_latents_of_a_real_size(backend, heads, block, spans):
    if backend.device != "cuda":
        pytest.skip("too large for the CPU")
    compare(backend, spans, heads, rank=512, rotary=64, block=block, padding=3)

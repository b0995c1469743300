"""The Triton kernels of `baton.kernels.sampling`, which never sort.

The first kernel draws a candidate from each chunk of a row, with no filter. The second takes the
best candidate. If the filters keep that token, it is the best of the kept tokens too. Otherwise its
chunk draws again among the higher logits. So top-p usually costs one pass over the row, to test the
candidate. Top-k, and a top-p that keeps rejecting, find their cut-off by bisection.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.pdl import USE_PDL, pdl_wait
from baton.kernels.metadata import NO_TOKEN, SamplingMetadata

_INF = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_CHUNK, _TILE = 4096, 8192  # logits in a chunk, and at a time in a pass over a row
_MAX_TESTS = tl.constexpr(3)  # of candidates against top-p, before its cut-off is searched for


class _Candidates(NamedTuple):
    """The best token so far of each chunk of a row."""

    tokens: tl.tensor
    logits: tl.tensor
    scores: tl.tensor  # (logit - the row's highest) / temperature + noise


@triton.jit
def _load(logits: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + token, token < VOCAB, -_INF).to(tl.float32)


@triton.jit
def _hash32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _exponential(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns exp(-noise) for each token's Gumbel noise."""
    bits = _hash32(token.to(tl.uint32) ^ tl.load(key).to(tl.uint32))
    bits = _hash32(bits + tl.load(key + 1).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners are where u is tiny, and there 1 - u would round it away.
    return tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u))


@triton.jit
def _first_best(values: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest value, and the lowest token that has it."""
    highest = tl.max(values)
    return highest, tl.min(tl.where(values == highest, token, 2**31 - 1))


@triton.jit
def _draw(mass: tl.tensor, token: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest log(mass) + noise, and its token. Only the winner takes a logarithm."""
    ratio, winner = _first_best(mass / _exponential(token, key), token)
    return tl.where(ratio > 0, tl.log(tl.maximum(ratio, 1e-37)), -_INF), winner


@triton.jit
def _draw_from_chunks(
    statistics: tl.tensor,  # [rows, chunks, 3]: a chunk's highest logit, its mass, and its score
    tokens: tl.tensor,  # [rows, chunks]
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A chunk's mass and score are relative to its own highest logit."""
    row, token = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    pdl_wait()
    temperature = tl.load(temperatures + row)
    x = _load(logits + row.to(tl.int64) * VOCAB, token, VOCAB)
    max_logit, winner = _first_best(tl.where(x < _INF, x, _INF), token)  # NaN counts as infinity
    total, score = 0.0, 0.0
    if (tl.abs(max_logit) < _INF) & (temperature > 0):
        mass = tl.exp((x - max_logit) * (1 / temperature))
        total = tl.sum(mass)
        score, winner = _draw(mass, token, keys + 2 * row)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(statistics + 3 * at, max_logit)
    tl.store(statistics + 3 * at + 1, total)
    tl.store(statistics + 3 * at + 2, score)
    tl.store(tokens + at, winner)


@triton.jit
def _partition(
    logits: tl.tensor,
    pivot: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    STRICT: tl.constexpr = False,  # leaves out the logits that equal `pivot`
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the mass of the logits from `pivot` up, their minimum, and the others' maximum.

    A logit's mass is `exp((logit - max_logit) * inv_temperature)`, so 0 for that counts them.
    """
    mass = tl.zeros([TILE], tl.float32)
    above, below = tl.full([TILE], _INF, tl.float32), tl.full([TILE], -_INF, tl.float32)
    for first in range(0, VOCAB, TILE):
        x = _load(logits, first + tl.arange(0, TILE), VOCAB)
        kept = x > pivot if STRICT else (x >= pivot) & (x > -_INF)
        mass += tl.where(kept, tl.exp(tl.where(kept, x - max_logit, 0.0) * inv_temperature), 0.0)
        above = tl.minimum(above, tl.where(kept, x, _INF))
        below = tl.maximum(below, tl.where(kept, -_INF, x))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    low: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature: tl.tensor,
    target_mass: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the highest logit from `low` up that has `target_mass` with those above it."""
    high = max_logit
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        mass, above, below = _partition(logits, pivot, max_logit, inv_temperature, VOCAB, TILE)
        low = tl.where(mass >= target_mass, above, low)
        high = tl.where(mass >= target_mass, high, below)
    return low


@triton.jit
def _best_from(
    low: tl.tensor,
    candidates: _Candidates,
    logits: tl.tensor,
    max_logit: tl.tensor,
    inv_temperature: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, _Candidates]:
    """Returns the best token with a logit from `low` up. A chunk draws again only if it leads."""
    tokens, values, scores = candidates.tokens, candidates.logits, candidates.scores
    _, best = _first_best(scores, tokens)
    draws_left = tokens.shape[0]  # one for each chunk is enough, and no input can make it loop
    while (draws_left > 0) & (tl.max(tl.where(tokens == best, values, -_INF)) < low):
        draws_left -= 1
        token = best // CHUNK * CHUNK + tl.arange(0, CHUNK)
        x = _load(logits, token, VOCAB)
        mass = tl.where(x >= low, tl.exp((x - max_logit) * inv_temperature), 0.0)
        score, winner = _draw(mass, token, key)
        is_redrawn = tokens == best
        tokens = tl.where(is_redrawn, winner, tokens)
        values = tl.where(is_redrawn, _load(logits, winner, VOCAB), values)
        scores = tl.where(is_redrawn, score, scores)
        _, best = _first_best(scores, tokens)
    return best, _Candidates(tokens, values, scores)


@triton.jit
def _sample(
    out: tl.tensor,
    statistics: tl.tensor,
    chunk_tokens: tl.tensor,
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    keys: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, chunk = tl.program_id(0), tl.arange(0, PADDED_CHUNKS)
    logits, key, at = logits + row.to(tl.int64) * VOCAB, keys + 2 * row, row * CHUNKS + chunk
    pdl_wait()
    temperature = tl.load(temperatures + row)
    top_p, top_k = tl.load(top_ps + row), tl.load(top_ks + row)
    chunk_max = tl.load(statistics + 3 * at, chunk < CHUNKS, -_INF)
    tokens = tl.load(chunk_tokens + at, chunk < CHUNKS, VOCAB)
    max_logit, token = _first_best(chunk_max, tokens)
    is_finite = tl.abs(max_logit) < _INF

    if is_finite & (temperature > 0):
        inv_t = 1 / temperature
        offset = (chunk_max - max_logit) * inv_t
        total = tl.sum(tl.load(statistics + 3 * at + 1, chunk < CHUNKS, 0.0) * tl.exp(offset))
        scores = tl.load(statistics + 3 * at + 2, chunk < CHUNKS, 0.0) + offset
        low = tl.full([], -_INF, tl.float32)
        if top_k > 0:
            _, low, _ = _partition(logits, low, max_logit, 0.0, VOCAB, TILE)
            low = _cutoff(logits, low, max_logit, 0.0, top_k, VOCAB, TILE)
            total, low, _ = _partition(logits, low, max_logit, inv_t, VOCAB, TILE)
        scores = tl.where(chunk_max >= low, scores, -_INF)
        candidates = _Candidates(tokens, _load(logits, tokens, VOCAB), scores)
        token, candidates = _best_from(low, candidates, logits, max_logit, inv_t, key, VOCAB, CHUNK)

        # Top-p keeps a token if the logits above its own hold less than that share of the mass.
        tests_left = tl.where(top_p < 1, _MAX_TESTS, 0)
        while (tests_left > 0) & (_load(logits, token, VOCAB) < max_logit):
            pivot = _load(logits, token, VOCAB)
            mass, low, _below = _partition(logits, pivot, max_logit, inv_t, VOCAB, TILE, True)
            tests_left = tl.where(mass < top_p * total, -1, tests_left - 1)
            if tests_left == 0:
                low = _cutoff(logits, low, max_logit, inv_t, top_p * total, VOCAB, TILE)
            if tests_left >= 0:
                token, candidates = _best_from(
                    low, candidates, logits, max_logit, inv_t, key, VOCAB, CHUNK
                )
    tl.store(out + row, tl.where(is_finite, tl.minimum(token, VOCAB - 1), _NO_TOKEN))


def sample(logits: Tensor, params: SamplingMetadata) -> Tensor:
    rows, vocab = logits.shape
    chunk, tile = (min(size, triton.next_power_of_2(vocab)) for size in (_CHUNK, _TILE))
    chunks = triton.cdiv(vocab, chunk)
    statistics = logits.new_empty(rows, chunks, 3, dtype=torch.float32)
    tokens = logits.new_empty(rows, chunks, dtype=torch.int32)
    _draw_from_chunks[rows, chunks](
        statistics,
        tokens,
        logits,
        params.temperature,
        params.keys,
        vocab,
        chunk,
        num_warps=max(chunk // 512, 1),
        launch_pdl=USE_PDL,
    )
    out = tokens.new_empty(rows)
    _sample[rows,](
        out,
        statistics,
        tokens,
        logits,
        *params,
        vocab,
        chunk,
        triton.next_power_of_2(chunks),
        tile,
        num_warps=max(tile // 256, 1),
        # Fused into a sum, a product rounds differently in each thread. Threads that then disagree
        # on a comparison with `total` would leave a loop at different times, and miss its barriers.
        enable_fp_fusion=False,
        launch_pdl=USE_PDL,
    )
    return out

"""Latent attention for 64 heads at a time, on Hopper, where the products cost more than the reads.

The queries and two tiles of keys fill shared memory, and the sums fill the registers. Triton's own
schedule then leaves the tensor cores idle half of the time, so this one is written out in Gluon.
Two warp groups sum half of the dimensions each. One also weighs the keys; the other loads them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton.kernels.cuda.mla_split_kv import keys_at, keys_of
from baton.kernels.cuda.pdl import pdl_wait

_TILE = gl.constexpr(64)  # heads, keys and rotary dimensions alike
_HALF = gl.constexpr(256)  # of the other dimensions

_COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_BY_HEAD = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# Triton 3.6 has the second names.
_join_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class _Shared(NamedTuple):
    """Tiles of keys take places 0 and 1 in turn. The queries have place 2."""

    halves: gl.shared_memory_descriptor  # two for each place
    ends: gl.shared_memory_descriptor  # the rotary dimensions, and then the keys' weights
    factors: gl.shared_memory_descriptor  # on the sums: before each tile, and at the end
    # Barriers.
    loaded: gl.shared_memory_descriptor
    weighed: gl.shared_memory_descriptor
    summed: gl.shared_memory_descriptor  # by the group that weighs


@gluon.jit
def _copy(
    shared: _Shared, place: gl.tensor, rows: gl.tensor, ends: gl.tensor, real: gl.tensor
) -> None:
    """Starts to fill a place, given where each row's two pieces begin."""
    rows = rows[:, None] + gl.arange(0, _HALF, gl.SliceLayout(0, _COPIED))[None, :]
    ends = ends[:, None] + gl.arange(0, _TILE, gl.SliceLayout(0, _COPIED))[None, :]
    for half in gl.static_range(2):
        target = shared.halves.index(2 * place + half)
        _start_copy(target, rows + half * _HALF, real[:, None])
    _start_copy(shared.ends.index(place), ends, real[:, None])


@gluon.jit
def _load(shared: _Shared, place: gl.tensor, keys: gl.tensor, real: gl.tensor) -> None:
    _copy(shared, place, keys, keys + 2 * _HALF, real)
    async_copy.mbarrier_arrive(shared.loaded.index(place), increment_count=False)


@gluon.jit
def _tell(barrier: gl.shared_memory_descriptor) -> None:
    _join_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def _store(out: gl.tensor, sums: gl.tensor, heads: gl.tensor) -> None:
    head = gl.arange(0, _TILE, _BY_HEAD)[:, None]
    out += head * 2 * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, _SUMS))[None, :]
    gl.store(out, sums.to(out.dtype.element_ty), head < heads)


@gluon.jit
def _weigh_and_sum(
    shared: _Shared,
    out: gl.tensor,
    heads: gl.tensor,
    keys: gl.tensor,
    tiles: gl.tensor,
    SCALE: gl.constexpr,
) -> tuple[gl.tensor]:
    """Returns the logarithms of the weights' totals."""
    sums = gl.zeros([_TILE, _HALF], gl.float32, _SUMS)
    best = gl.full([_TILE], -1e20, gl.float32, gl.SliceLayout(1, _SCORES))
    total = gl.zeros_like(best)
    key = gl.arange(0, _TILE, gl.SliceLayout(0, _SCORES))[None, :]
    for tile in range(tiles):
        place = tile % 2
        mbarrier.wait(shared.loaded.index(place), tile // 2 % 2)
        hopper.fence_async_shared()
        ends, score = shared.ends.index(place), gl.zeros([_TILE, _TILE], gl.float32, _SCORES)
        score = hopper.warpgroup_mma(
            shared.ends.index(2), ends.permute((1, 0)), score, use_acc=False, is_async=True
        )
        for half in gl.static_range(2):
            latent = shared.halves.index(2 * place + half).permute((1, 0))
            score = hopper.warpgroup_mma(
                shared.halves.index(4 + half), latent, score, is_async=True
            )
        score = hopper.warpgroup_mma_wait(deps=(score,))
        if tile == tiles - 1:
            score = gl.where(key < keys - tile * _TILE, score, -1e30)

        new_best = gl.maximum(best, gl.max(score, 1) * SCALE)
        weight, decay = gl.exp2(score * SCALE - new_best[:, None]), gl.exp2(best - new_best)
        rounded = weight.to(ends.dtype)
        _join_warps()
        ends.store(rounded)
        shared.factors.index(place).store(decay)
        hopper.fence_async_shared()
        _tell(shared.weighed.index(place))

        sums *= gl.convert_layout(decay, _BY_HEAD, assert_trivial=True)[:, None]
        rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, _SUMS, 2), assert_trivial=True)
        sums = hopper.warpgroup_mma(rounded, shared.halves.index(2 * place), sums, is_async=True)
        best, total = new_best, total * decay + gl.sum(weight, 1)
        sums, rounded = hopper.warpgroup_mma_wait(deps=(sums, rounded))
        _tell(shared.summed.index(place))

    total = gl.convert_layout(gl.maximum(total, 1e-30), _BY_HEAD)  # an empty part
    shared.factors.index(2).store(1 / total)
    _tell(shared.weighed.index(2))
    _store(out, sums * (1 / total)[:, None], heads)
    return (gl.convert_layout(best, _BY_HEAD) + gl.log2(total),)


@gluon.jit
def _load_and_sum(
    shared: _Shared,
    out: gl.tensor,
    heads: gl.tensor,
    cache: gl.tensor,
    table: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    tiles: gl.tensor,
    S: gl.constexpr,
) -> None:
    sums = gl.zeros([_TILE, _HALF], gl.float32, _SUMS)
    key = gl.arange(0, _TILE, gl.SliceLayout(1, _COPIED))
    for tile in range(gl.minimum(tiles, 2)):
        first = begin + tile * _TILE
        _load(shared, tile, cache + keys_at(first, key, end, table, S), key < end - first)
    for tile in range(tiles):
        place, phase, first = tile % 2, tile // 2 % 2, begin + (tile + 2) * _TILE
        later = cache + keys_at(first, key, end, table, S)
        mbarrier.wait(shared.weighed.index(place), phase)
        sums *= shared.factors.index(place).load(_BY_HEAD)[:, None]
        sums = hopper.warpgroup_mma(
            shared.ends.index(place), shared.halves.index(2 * place + 1), sums
        )
        if tile + 2 < tiles:
            _join_warps()
            mbarrier.wait(shared.summed.index(place), phase)
            _load(shared, place, later, key < end - first)
    mbarrier.wait(shared.weighed.index(2), 0)
    _store(out + _HALF, sums * shared.factors.index(2).load(_BY_HEAD)[:, None], heads)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["table_width", "splits"])
def attend_wide(
    parts: gl.tensor,  # [tokens, splits, heads, rank]
    log_totals: gl.tensor,  # [tokens, splits, heads], if there is more than one split
    absorbed: gl.tensor,
    absorbed_token_stride: gl.tensor,
    absorbed_head_stride: gl.tensor,
    rotated: gl.tensor,
    rotated_token_stride: gl.tensor,
    rotated_head_stride: gl.tensor,
    cache: gl.tensor,
    block_tables: gl.tensor,
    table_width: gl.tensor,
    rows: gl.tensor,
    starts: gl.tensor,
    lengths: gl.tensor,
    counts: gl.tensor,
    splits: gl.tensor,
    S: gl.constexpr,
    HEADS: gl.constexpr,
    KEYS: gl.constexpr,
) -> None:
    gl.static_assert(HEADS == _TILE and KEYS == _TILE)
    part = (gl.program_id(0) // gl.cdiv(S.heads, _TILE)).to(gl.int64)
    first_head = gl.program_id(0) % gl.cdiv(S.heads, _TILE) * _TILE
    row, begin, end = keys_of(part, splits, rows, starts, lengths, counts, _TILE)
    shared = _Shared(
        gl.allocate_shared_memory(cache.dtype.element_ty, [6, _TILE, _HALF], _SWIZZLED),
        gl.allocate_shared_memory(cache.dtype.element_ty, [3, _TILE, _TILE], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [3, _TILE], _PLAIN),
        _barriers(2, 128),
        _barriers(3, 1),
        _barriers(2, 1),
    )
    pdl_wait()

    head = (first_head + gl.arange(0, _TILE, gl.SliceLayout(1, _COPIED))).to(gl.int64)
    absorbed += part // splits * absorbed_token_stride + head * absorbed_head_stride
    rotated += part // splits * rotated_token_stride + head * rotated_head_stride
    _copy(shared, 2, absorbed, rotated, head < S.heads)
    async_copy.commit_group()
    async_copy.wait_group(0)

    # Even an empty part takes a tile: a way around the loop makes ptxas serialize its products.
    tiles, table = gl.maximum(gl.cdiv(end - begin, _TILE), 1), block_tables + row * table_width
    at, heads = part * S.heads + first_head, S.heads - first_head
    out = parts + at * S.rank
    (log_total,) = gl.warp_specialize(
        [
            (_weigh_and_sum, (shared, out, heads, end - begin, tiles, S.scale)),
            (_load_and_sum, (shared, out, heads, cache, table, begin, end, tiles, S)),
        ],
        [4],
        [232],
    )
    if log_totals is not None:
        index = gl.arange(0, _TILE, _BY_HEAD)
        gl.store(log_totals + at + index, log_total, index < heads)

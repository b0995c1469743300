import pytest
import torch

from baton.kernels.linear import linear
from baton.kernels.metadata import AttentionMetadata, QKNorm
from baton.kernels.norm import add_rms_norm
from tests.support import fp8_kv


def wide(tensor):
    return tensor.cpu().double()


def rms(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


@pytest.mark.parametrize("with_update", [False, True])
def test_norm_adds_to_the_residual_in_place(backend, with_update):
    residual, update, weight = backend.random(5, 576), backend.random(5, 576), backend.random(576)
    total = wide(residual) + wide(update) * with_update
    norm = backend.kernel("norm", "add_rms_norm")
    out = norm(residual, update if with_update else None, weight, 1e-5)
    backend.assert_close(residual, total)
    backend.assert_close(out, rms(total, wide(weight)))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 576, 104),
        (3, 40, 7),
        (4, 32, 8),
        (7, 64, 40),
        (16, 96, 24),
        (17, 64, 8),
        (40, 64, 8),
        (113, 576, 72),
        (150, 4096, 16),
    ],
)
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_for_few_tokens_and_many(backend, shape, with_bias):
    tokens, inputs, outputs = shape
    x, weight = backend.random(tokens, inputs), backend.random(outputs, inputs)
    bias = backend.random(outputs)
    expected = wide(x) @ wide(weight).T + wide(bias) * with_bias
    backend.assert_close(linear(x, weight, bias if with_bias else None), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_round_as_torchs_do(dtype):
    torch.manual_seed(0)
    residual, update = (torch.randn(2, 9, 1000) * 10 ** torch.linspace(-8, 4, 1000)).to(dtype)
    expected = residual + update
    add_rms_norm(residual, update, torch.ones(1000, dtype=dtype), 1e-5)
    assert torch.equal(residual, expected)


def test_silu_gates_the_second_half(backend):
    both = backend.random(3, 2 * 1536)
    gate, up = wide(both).chunk(2, -1)
    backend.assert_close(backend.kernel("activation", "silu_mul")(both), gate * gate.sigmoid() * up)


@pytest.mark.parametrize("tokens", [3, 2200])
def test_both_projections_and_the_gate_in_one(backend, tokens):
    x, weight = backend.random(tokens, 72), backend.random(2 * 136, 72) / 8
    gate, up = (wide(x) @ wide(weight).T).chunk(2, -1)
    out = backend.kernel("gated_linear", "gated_linear")(x, weight)
    backend.assert_close(out, gate * gate.sigmoid() * up)


def turn(heads, angles, interleaved):
    turns = torch.exp(1j * wide(angles)[:, None])
    if interleaved:
        turned = torch.complex(heads[..., 0::2], heads[..., 1::2]) * turns
        return torch.view_as_real(turned).flatten(2)
    turned = torch.complex(*heads.chunk(2, -1)) * turns
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (16, 4, 24)])
@pytest.mark.parametrize(("normed", "interleaved"), [(False, False), (True, False), (True, True)])
def test_rope_rotates_and_fills_only_its_slots(backend, heads, kv_heads, dim, normed, interleaved):
    positions, slots = [0, 7, 3], [13, 2, 9]
    qkv, cache = (
        backend.random(3, heads + 2 * kv_heads, dim),
        backend.random(3, kv_heads, 2, 5, dim),
    )
    angles = torch.rand(8, dim // 2) * 6
    norm = QKNorm(backend.random(dim), backend.random(dim), 1e-5) if normed else None

    queries, keys, values = wide(qkv).split([heads, kv_heads, kv_heads], 1)
    if norm:
        queries, keys = rms(queries, wide(norm.query_weight)), rms(keys, wide(norm.key_weight))
    rotated = turn(torch.cat([queries, keys], 1), angles[positions], interleaved)
    filled = wide(cache)
    for token, slot in enumerate(slots):
        filled[slot // 5, :, 0, slot % 5] = rotated[token, heads:]
        filled[slot // 5, :, 1, slot % 5] = values[token]

    batch = AttentionMetadata(backend.ints(positions), backend.ints(slots), *[None] * 5, 3, 1, ())
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1).to(backend.device)
    backend.kernel("rope", "rotate_and_store")(qkv, cos_sin, cache, batch, norm, interleaved)
    backend.assert_close(qkv, torch.cat([rotated, values], 1))
    backend.assert_close(cache, filled)


@pytest.mark.parametrize(("heads", "rank", "rotary"), [(128, 512, 64), (3, 40, 24)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_latent_is_normed_and_fills_only_its_slot(backend, heads, rank, rotary, interleaved):
    positions, slots, angles = [0, 7, 3, 0], [13, 2, 9, -1], torch.rand(8, rotary // 2) * 6
    queries, keys = backend.random(4, heads, 16 + rotary), backend.random(4, rank + rotary)
    cache, weight = backend.random(3, 1, 1, 5, rank + rotary), backend.random(rank)

    expected, filled = wide(queries), wide(cache).view(15, -1)
    expected[..., 16:] = turn(expected[..., 16:], angles[positions], interleaved)
    ends = turn(wide(keys)[:, None, rank:], angles[positions], interleaved)[:, 0]
    filled[slots[:3]] = torch.cat([rms(wide(keys)[:, :rank], wide(weight)), ends], 1)[:3]

    batch = AttentionMetadata(backend.ints(positions), backend.ints(slots), *[None] * 5, 3, 1, ())
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1).to(backend.device)
    store = backend.kernel("mla_rope", "rotate_and_store_latent")
    store(queries, keys, weight, 1e-5, cos_sin, cache, batch, interleaved)
    backend.assert_close(queries[:3], expected[:3])
    backend.assert_close(cache.view(15, -1), filled)


@pytest.mark.parametrize(("dim", "block"), [(128, 16), (24, 5)])
def test_an_fp8_cache_gets_torchs_bytes_and_attention_the_same_values(backend, dim, block):
    heads, kv_heads, slots = 14, 3, torch.tensor([block + 3, 2, 2 * block])
    qkv = backend.random(3, heads + 2 * kv_heads, dim)
    qkv *= 10 ** torch.linspace(-4, 0, dim, device=backend.device)  # down to e4m3's subnormals
    qkv[1] *= 5000
    qkv[2, -1] = 0
    before = qkv.cpu().clone()
    kv = before[:, heads:].unflatten(1, (2, kv_heads)).transpose(1, 2)
    plain = torch.randn(3, kv_heads, 2, block, dim)
    cache = fp8_kv.packed(plain).to(backend.device)
    plain[slots // block, :, :, slots % block] = kv.float()

    batch = AttentionMetadata(
        backend.ints([0] * 3), backend.ints(slots.tolist()), *[None] * 5, 3, 1, ()
    )
    no_turn = torch.tensor([[[1.0] * (dim // 2), [0.0] * (dim // 2)]], device=backend.device)
    backend.kernel("rope", "rotate_and_store")(qkv, no_turn, cache, batch, None)
    stored, expected = cache.cpu(), fp8_kv.packed(plain)
    assert ((stored == expected) | (stored | expected == 0x80)).all()  # a zero has either sign
    rounded = fp8_kv.rounded(kv).transpose(1, 2).flatten(1, 2).to(backend.dtype)
    torch.testing.assert_close(qkv.cpu(), torch.cat([before[:, :heads], rounded], 1))


def test_blocks_land_byte_for_byte_and_nothing_else_changes(backend):
    source, target = (
        torch.randint(256, (2, blocks, 20_032), dtype=torch.uint8, device=backend.device)
        for blocks in (8, 10)
    )
    sources, targets = [1, 2, 3, 7, 0], [4, 5, 9, 0, 1]
    expected = target.clone()
    expected[:, targets, 64:] = source[:, sources, :-64]
    ids = backend.ints([*sources, 4]), backend.ints([*targets, 2])
    backend.kernel("block_copy", "prepare_copy")(source[..., :-64], target[..., 64:], *ids)(5)
    assert torch.equal(target, expected)

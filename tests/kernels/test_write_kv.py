import pytest
import torch

from baton.kernels.attention.selector import get_backend
from baton.kernels.metadata import AttentionMetadata, QKNorm
from tests.support import fp8_kv


def as_float64(tensor):
    return tensor.cpu().double()


def rms(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def rotate(heads, angles, interleaved):
    rotations = torch.exp(1j * as_float64(angles)[:, None])
    if interleaved:
        rotated = torch.complex(heads[..., 0::2], heads[..., 1::2]) * rotations
        return torch.view_as_real(rotated).flatten(2)
    rotated = torch.complex(*heads.chunk(2, -1)) * rotations
    return torch.cat([rotated.real, rotated.imag], -1)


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

    queries, keys, values = as_float64(qkv).split([heads, kv_heads, kv_heads], 1)
    if norm:
        queries, keys = (
            rms(queries, as_float64(norm.query_weight)),
            rms(keys, as_float64(norm.key_weight)),
        )
    rotated = rotate(torch.cat([queries, keys], 1), angles[positions], interleaved)
    filled = as_float64(cache)
    for token, slot in enumerate(slots):
        filled[slot // 5, :, 0, slot % 5] = rotated[token, heads:]
        filled[slot // 5, :, 1, slot % 5] = values[token]

    batch = AttentionMetadata(backend.ints(positions), backend.ints(slots), *[None] * 5, 3, 1, ())
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1).to(backend.device)
    reference_qkv, reference_cache = (x.to(torch.float64, copy=True) for x in (qkv, cache))
    get_backend("torch").write_kv(reference_qkv, cos_sin, reference_cache, batch, norm, interleaved)
    backend.attention.write_kv(qkv, cos_sin, cache, batch, norm, interleaved)
    backend.assert_close(qkv, reference_qkv)
    backend.assert_close(cache, reference_cache)
    backend.assert_close(qkv, torch.cat([rotated, values], 1))
    backend.assert_close(cache, filled)


@pytest.mark.parametrize(("heads", "rank", "rotary"), [(128, 512, 64), (3, 40, 24)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_latent_is_normed_and_fills_only_its_slot(backend, heads, rank, rotary, interleaved):
    positions, slots, angles = [0, 7, 3, 0], [13, 2, 9, -1], torch.rand(8, rotary // 2) * 6
    queries, keys = backend.random(4, heads, 16 + rotary), backend.random(4, rank + rotary)
    cache, weight = backend.random(3, 1, 1, 5, rank + rotary), backend.random(rank)

    expected, filled = as_float64(queries), as_float64(cache).view(15, -1)
    expected[..., 16:] = rotate(expected[..., 16:], angles[positions], interleaved)
    k_rope = rotate(as_float64(keys)[:, None, rank:], angles[positions], interleaved)[:, 0]
    filled[slots[:3]] = torch.cat([rms(as_float64(keys)[:, :rank], as_float64(weight)), k_rope], 1)[
        :3
    ]

    batch = AttentionMetadata(backend.ints(positions), backend.ints(slots), *[None] * 5, 3, 1, ())
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1).to(backend.device)
    reference_queries, reference_cache = (x.to(torch.float64, copy=True) for x in (queries, cache))
    get_backend("torch").write_latent_kv(
        reference_queries, keys.double(), weight, 1e-5, cos_sin, reference_cache, batch, interleaved
    )
    backend.attention.write_latent_kv(
        queries, keys, weight, 1e-5, cos_sin, cache, batch, interleaved
    )
    backend.assert_close(queries[:3], reference_queries[:3])
    backend.assert_close(cache, reference_cache)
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
    identity = torch.tensor([[[1.0] * (dim // 2), [0.0] * (dim // 2)]], device=backend.device)
    backend.attention.write_kv(qkv, identity, cache, batch, None, False)
    stored, expected = cache.cpu(), fp8_kv.packed(plain)
    assert ((stored == expected) | (stored | expected == 0x80)).all()  # a zero has either sign
    rounded = fp8_kv.rounded(kv).transpose(1, 2).flatten(1, 2).to(backend.dtype)
    torch.testing.assert_close(qkv.cpu(), torch.cat([before[:, :heads], rounded], 1))

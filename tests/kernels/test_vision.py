"""A vision tower's operations, against their formulas in float64."""

import pytest
import torch
from torch.nn.functional import gelu, layer_norm

from baton.kernels.vision import Segments, attend_in_segments, linear_gelu_tanh


@pytest.mark.parametrize("has_update", [False, True])
def test_layer_norm_adds_the_update_in_place(backend, has_update):
    residual, update = backend.random(5, 1152) + 3, backend.random(5, 1152)
    weight, bias = backend.random(2, 1152)
    total = residual.double() + (update.double() if has_update else 0)
    normed = backend.kernel("vision", "add_layer_norm")(
        residual, update if has_update else None, weight, bias, 1e-6
    )
    backend.assert_close(residual, total)
    backend.assert_close(normed, layer_norm(total, [1152], weight.double(), bias.double(), 1e-6))


@pytest.mark.parametrize(("heads", "dim"), [(16, 72), (3, 8)])
def test_rope_turns_queries_and_keys_and_leaves_values(backend, heads, dim):
    qkv, angles = backend.random(5, 3, heads, dim), torch.randn(5, dim // 2)
    expected = qkv.cpu().double()
    turned = torch.complex(*expected[:, :2].chunk(2, -1)) * (1j * angles[:, None, None]).exp()
    expected[:, :2] = torch.cat((turned.real, turned.imag), -1)
    cos_sin = torch.stack((angles.cos(), angles.sin()), 1).to(backend.device)
    backend.kernel("vision", "rotate_patches")(qkv, cos_sin)
    backend.assert_close(qkv, expected)


def test_a_patch_attends_to_all_of_its_segment_and_no_further(backend):
    qkv = backend.random(87, 3, 2, 72)
    segment = torch.arange(4).repeat_interleave(torch.tensor([40, 40, 1, 6]))
    queries, keys, values = qkv.cpu().double().permute(1, 2, 0, 3)
    scores = (queries @ keys.mT / 72**0.5).masked_fill(segment != segment[:, None], -torch.inf)
    attended = attend_in_segments(qkv, [Segments(2, 40), Segments(1, 1), Segments(1, 6)])
    backend.assert_close(attended, (scores.softmax(-1) @ values).transpose(0, 1).flatten(1))


def test_the_fused_gelu_is_the_tanh_approximation(backend):
    x, weight, bias = backend.random(40, 64), backend.random(48, 64) / 8, backend.random(48)
    expected = gelu(x.double() @ weight.double().T + bias.double(), approximate="tanh")
    backend.assert_close(linear_gelu_tanh(x, weight, bias), expected)

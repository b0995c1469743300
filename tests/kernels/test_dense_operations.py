"""Norm, linear and SwiGLU's gate, against their references in float64."""

import pytest
import torch

from baton.kernels.activation import silu_mul_reference
from baton.kernels.linear import gated_linear, gated_linear_reference, linear, linear_reference
from baton.kernels.norm import add_rms_norm, add_rms_norm_reference


@pytest.mark.parametrize("with_update", [False, True])
@pytest.mark.parametrize("size", [576, 43])
def test_norm_adds_to_the_residual_in_place(backend, with_update, size):
    residual, weight = backend.random(5, size), backend.random(size)
    update = backend.random(5, size) if with_update else None
    total = residual.double() + (update if with_update else 0)
    out = backend.kernel("norm", "add_rms_norm")(residual, update, weight, 1e-5)
    backend.assert_close(residual, total)
    backend.assert_close(out, add_rms_norm_reference(total, None, weight.double(), 1e-5))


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
        (2, 64, 2056),
        (5, 32, 48),
        (16, 1568, 56),
        (21, 64, 88),
        (290, 800, 112),
        (9, 40, 515),
    ],
)
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_for_few_tokens_and_many(backend, shape, with_bias):
    tokens, inputs, outputs = shape
    operands = [backend.random(tokens, inputs), backend.random(outputs, inputs)]
    operands += [backend.random(outputs)] if with_bias else []
    backend.assert_close(linear(*operands), linear_reference(*(x.double() for x in operands)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_round_as_torchs_do(instruction_set, dtype):
    torch.manual_seed(0)
    residual, update = (torch.randn(2, 9, 1000) * 10 ** torch.linspace(-8, 4, 1000)).to(dtype)
    expected = residual + update
    add_rms_norm(residual, update, torch.ones(1000, dtype=dtype), 1e-5)
    assert torch.equal(residual, expected)


@pytest.mark.parametrize("size", [1536, 91])
def test_silu_gates_the_second_half(backend, size):
    gate_up = backend.random(3, 2 * size)
    out = backend.kernel("activation", "silu_mul")(gate_up)
    backend.assert_close(out, silu_mul_reference(gate_up.double()))


@pytest.mark.parametrize("tokens", [3, 2200])
def test_both_projections_and_the_gate_in_one(backend, tokens):
    fused = (
        backend.kernel("gated_linear", "gated_linear") if backend.is_interpreted else gated_linear
    )
    x, weight = backend.random(tokens, 72), backend.random(2 * 136, 72) / 8
    backend.assert_close(fused(x, weight), gated_linear_reference(x.double(), weight.double()))

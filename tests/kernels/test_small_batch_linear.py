import pytest
import torch

from baton.kernels.layer_options import GELU_TANH
from baton.kernels.linear import gated_linear_reference, linear_reference

# Tokens, inputs and outputs. The last ones take the tiles of wide layers.
SHAPES = [(1, 1100, 21), (1, 8, 2), (1, 2048, 5), (3, 300, 37), (16, 64, 16), (17, 300, 37)]
SHAPES += [(40, 72, 2200), (64, 72, 4300), (100, 72, 4300)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("gated", "with_bias"), [(False, False), (False, True), (True, True)])
def test_it_equals_the_reference_at_sizes_that_fill_no_tile(backend, shape, gated, with_bias):
    if backend.name != "triton" or (backend.dtype.itemsize > 2 and not backend.is_interpreted):
        pytest.skip("it is a Triton kernel for 16 bits")
    if backend.device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("its tiles need Hopper's shared memory")
    from baton.kernels.cuda.small_batch_linear import small_batch_linear

    tokens, inputs, outputs = shape
    rows = outputs * (1 + gated)
    operands = [backend.random(tokens, inputs), backend.random(rows, inputs) / inputs**0.5]
    operands += [backend.random(rows)] if with_bias else []
    reference = gated_linear_reference if gated else linear_reference
    options = {"activation": GELU_TANH} if gated else {}
    expected = reference(*(each.double() for each in operands), **options)
    backend.assert_close(small_batch_linear(*operands, **options), expected)

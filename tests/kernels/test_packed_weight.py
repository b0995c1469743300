import pytest
import torch

from baton.core.errors import BatonError
from baton.kernels.packed_types import PlainRows
from baton.kernels.packed_weight import dequantize_reference, write_rows
from tests.support.packed_weights import FORMATS, empty_weight, random_weight, spec_of


@pytest.mark.parametrize("has_gpu_layout", [False, True])
@pytest.mark.parametrize("inputs", [range(576), range(200, 411), range(8)])
@pytest.mark.parametrize("name", FORMATS)
def test_a_share_reads_back_as_it_was_written(name, inputs, has_gpu_layout, monkeypatch):
    monkeypatch.setattr("baton.kernels.packed_weight._MAX_ELEMENTS_AT_ONCE", 4000)
    spec = spec_of(name, 42, 576, inputs)
    weight, values = random_weight(spec, torch.float32, experts=2, has_gpu_layout=has_gpu_layout)
    for expert, expected in enumerate(values):
        actual = dequantize_reference(weight.of_expert(expert), torch.float32)
        torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=0)


def test_fp4_keeps_scales_of_any_size_and_sign():
    weight = empty_weight(spec_of("mxfp4", 4, 64), torch.float16)
    scales = torch.tensor([[2.0**100, 2.0**75], [2.0**-120, -(2.0**-110)], [0, 0], [torch.nan, 1]])
    write_rows(weight, 0, PlainRows(torch.full((4, 64), 3, dtype=torch.uint8), scales))
    values = dequantize_reference(weight, torch.float32)
    assert torch.equal(values[:3], 1.5 * scales[:3].repeat_interleave(32, 1))
    assert not values[3].isfinite().any()


def test_an_activation_order_with_uneven_groups_is_refused():
    weight = empty_weight(spec_of("int4-order", 1, 128), torch.float32)
    codes, scales = torch.zeros(1, 128, dtype=torch.uint8), torch.ones(1, 2)
    with pytest.raises(BatonError, match="other sizes than 64"):
        write_rows(weight, 0, PlainRows(codes, scales, scales, groups=torch.arange(128) // 100))

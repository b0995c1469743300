"""Compares the GPU's kernels for packed weights with float64 products of the plain codes."""

import pytest
import torch

from baton.kernels.layer_options import GELU_TANH, ExpertOptions, GateActivation
from baton.kernels.linear import gated_linear_reference, linear_reference
from baton.kernels.metadata import TopK
from baton.kernels.moe import fused_moe_reference, packed_fused_moe
from baton.kernels.packed_linear import packed_gated_linear, packed_linear
from tests.support.packed_weights import FORMATS, random_weight, spec_of

pytest.importorskip("triton")

from baton.kernels.cuda import packed_linear as dense
from baton.kernels.cuda import packed_moe
from baton.kernels.cuda.packed_codes import Matrix, format_of
from tests.support.gluon_interpreter import interpreted_gluon

BF16, FP16 = torch.bfloat16, torch.float16
DEVICES = [
    pytest.param("cpu", marks=pytest.mark.model),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    if request.param == "cuda":
        yield "cuda"
        return
    if torch.cuda.is_available():
        pytest.skip("these kernels are compiled here: `make test-gpu` runs them")
    with interpreted_gluon():
        yield "cpu"


def assert_close(actual, expected):
    error = (actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < {torch.float32: 1e-5, FP16: 3e-3, BF16: 2e-2}[actual.dtype]


def check_product(spec, tokens, gated, dtype, device, product=dense.packed_linear, **overrides):
    weight, values = random_weight(spec, dtype, device, has_gpu_layout=True)
    x, bias = torch.randn(tokens, len(spec.inputs)).to(dtype), torch.randn(spec.outputs).to(dtype)
    bias *= values.norm(dim=1).mean()
    reference = gated_linear_reference if gated else linear_reference
    options = {"activation": GELU_TANH} if gated else {}
    actual = product(x.to(device), weight, bias.to(device), **options, **overrides)
    assert_close(actual, reference(x.double(), values, bias.double(), **options))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "int4-order"])
def test_codes_become_their_values_rounded_once(name, dtype, device):
    spec = spec_of(name, 40, 264)
    weight, values = random_weight(spec, dtype, device, has_gpu_layout=True)
    actual = dense.dequantize_columns(Matrix.of(weight), format_of(spec), dtype).cpu()
    # The global scale is applied in float32, and the interpreter then rounds toward zero.
    error = torch.finfo(dtype).eps if name == "nvfp4" else 0
    torch.testing.assert_close(actual, values.to(dtype), rtol=error, atol=error * 1e-4)


# The format, tokens, outputs, this rank's inputs of 1,400, the gate, the dtype, and the tiles.
PRODUCTS = [
    ("int4", 1, 24, range(1400), False, BF16, {"warps": 1}),
    ("int4", 1, 20, range(1024), True, FP16, {}),
    ("int4-zeros", 3, 40, range(24, 700), True, BF16, {"rows": 32}),
    ("int8-channel", 8, 9, range(1400), False, BF16, {}),
    ("mxfp4", 1, 16, range(720, 1400), True, BF16, {}),
    ("nvfp4", 2, 24, range(576), False, FP16, {}),
    ("int4-order", 5, 16, range(700, 1400), False, BF16, {}),
    ("int4", 9, 136, range(1400), True, BF16, {}),
    ("int4-order", 17, 24, range(300), False, FP16, {"stages": 3}),
    ("int8-zeros", 40, 37, range(131, 400), False, BF16, {}),
    ("nvfp4", 130, 140, range(264), True, BF16, {}),
]


@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: f"{case[0]}-{case[1]}")
def test_products_are_right_at_sizes_that_fill_no_tile(case, device):
    name, tokens, outputs, inputs, gated, dtype, overrides = case
    check_product(spec_of(name, outputs, 1400, inputs), tokens, gated, dtype, device, **overrides)


@pytest.mark.parametrize(("name", "gated"), [("mxfp4", True), ("int4-order", False)])
def test_a_long_prompt_meets_the_dequantized_weight(name, gated, device, monkeypatch):
    monkeypatch.setattr("baton.kernels.cuda.packed_gemm.MAX_TOKENS", 8)
    check_product(spec_of(name, 24, 576, range(16, 200)), 9, gated, FP16, device)


@pytest.mark.parametrize("device", DEVICES[:1], indirect=True)
def test_cards_before_hopper_get_the_same_product(device, monkeypatch):
    monkeypatch.setattr("baton.kernels.cuda.packed_gemm._ON_HOPPER", False)
    check_product(spec_of("int4", 24, 576), 20, True, BF16, device)


def check_experts(name, tokens, dtype, device, run):
    experts, hidden, inner, share = 8, 40, 200, range(72, 96)
    specs = spec_of(name, 2 * len(share), hidden), spec_of(name, hidden, inner, share)
    (gate_up, gate_up_values), (down, down_values) = (
        random_weight(spec, dtype, device, experts, has_gpu_layout=True) for spec in specs
    )
    x, shared = torch.randn(2, tokens, hidden).to(dtype)
    biases = [torch.randn(experts, spec.outputs).to(dtype) / 8 for spec in specs]
    weights, ids = torch.rand(tokens, 3).topk(2)  # so an expert may need two tiles
    ids = (3 * ids).int()
    ids[-1, 0] = -1  # another rank's
    gate, shared = GateActivation(1.702, 0.0, 1.0, 7.0), shared / 8
    expected = fused_moe_reference(
        x.double(),
        gate_up_values,
        down_values,
        TopK(ids, weights),
        shared,
        ExpertOptions(gate, *biases),
    )
    x, ids, weights, shared, *biases = (t.to(device) for t in (x, ids, weights, shared, *biases))
    actual = run(x, gate_up, down, TopK(ids, weights), shared, ExpertOptions(gate, *biases))
    assert_close(actual, expected)


@pytest.mark.parametrize("tokens", [2, 30])
@pytest.mark.parametrize("name", ["mxfp4", "int4-order"])
def test_each_pair_meets_its_own_expert(name, tokens, device):
    check_experts(name, tokens, BF16, device, packed_moe.packed_fused_moe)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_operations_reach_the_gpu_in_any_dtype(dtype):
    spec = spec_of("int4", 24, 576)
    check_product(spec, 1, False, dtype, "cuda", packed_linear)
    check_product(spec, 20, True, dtype, "cuda", packed_gated_linear)
    check_experts("mxfp4", 30, dtype, "cuda", packed_fused_moe)
